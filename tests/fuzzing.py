"""Makes requests, sound and unsound, from a server's own OpenAPI document."""

import schemathesis
from hypothesis import HealthCheck, given, settings


def statuses_of_generated_requests(http, paths=None):
    """Calls every operation, or those of `paths`, and fails at a 5xx."""
    document = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    document.config.generation.update(modes=list(schemathesis.GenerationMode))
    base_url, tried = str(http.base_url), set()
    key = {name: value for name, value in http.headers.items() if name == "authorization"}
    for operation in (found.ok() for found in document.get_all_operations()):
        if paths and operation.path not in paths:
            continue
        cases = operation.as_strategy() | operation.as_strategy(
            generation_mode=schemathesis.GenerationMode.NEGATIVE
        )

        @settings(max_examples=8, suppress_health_check=list(HealthCheck))
        @given(cases)
        def call(case):
            reply = case.call(base_url=base_url, headers=key, timeout=120)
            assert reply.status_code < 500, reply.text
            tried.add(reply.status_code)

        call()
    return tried
