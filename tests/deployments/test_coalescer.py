import asyncio
import contextvars

from gpt2_serve.cluster.cache_client import Coalescer

REQUEST = contextvars.ContextVar("request", default=None)


def run_all(items, leaving=()):
    """Sends the first item alone, and the rest during its call. Returns the calls, and the outcomes."""
    calls = []

    async def main():
        began, go_on = asyncio.Event(), asyncio.Event()

        async def halve(batch):
            calls.append(batch)
            assert REQUEST.get() is None
            began.set()
            await go_on.wait()
            if "cancel" in batch:
                raise asyncio.CancelledError
            return [item / 2 for item in batch]

        REQUEST.set("one client's")
        coalescer = Coalescer(halve, max_items=3)
        callers = [asyncio.create_task(coalescer.run(items[0]))]
        await began.wait()
        callers += [asyncio.create_task(coalescer.run(item)) for item in items[1:]]
        await asyncio.sleep(0)
        for i in leaving:
            callers[i].cancel()
        go_on.set()
        return await asyncio.gather(*callers, return_exceptions=True)

    return calls, [type(each) if isinstance(each, BaseException) else each for each in asyncio.run(main())]


def test_a_lone_item_goes_at_once_and_those_that_arrive_meanwhile_share_calls():
    assert run_all([2, 4, 6, 8, 10]) == ([[2], [4, 6, 8], [10]], [1, 2, 3, 4, 5])


def test_a_caller_that_leaves_harms_no_other():
    left = asyncio.CancelledError
    assert run_all([2, 4, 6], leaving=[0, 1]) == ([[2], [4, 6]], [left, left, 3])


def test_a_call_that_fails_or_is_cancelled_ends_only_its_own_callers():
    assert run_all([2, "four", 6, 8, 10])[1] == [1, TypeError, TypeError, TypeError, 5]
    assert run_all(["cancel", 4])[1] == [asyncio.CancelledError, 2]
