"""Everything about a sampling option follows from its one declaration."""

import pytest
import typer

from gpt2_serve.cli.main import app
from gpt2_serve.core.fields import validate_fields
from gpt2_serve.core.requests import CompletionBody
from gpt2_serve.errors import InvalidRequest
from gpt2_serve.sampling_params import OPTIONS, SamplingParams
from tests.loopback import ROOT


def params_of(**fields):
    return validate_fields(fields, CompletionBody).decode().params


def test_an_empty_body_has_the_declared_defaults():
    assert params_of() == SamplingParams()


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.bounds])
def test_the_route_passes_on_the_lowest_value_and_refuses_one_below(name):
    lowest = OPTIONS[name].bounds["ge"]
    assert getattr(params_of(**{name: lowest}), name) == lowest
    with pytest.raises(InvalidRequest, match=f"{name} should be greater"):
        params_of(**{name: lowest - 1})


def test_each_option_has_its_flag_and_its_line_in_the_manual():
    flags = {flag.name: flag for flag in typer.main.get_command(app).commands["generate"].params}
    del flags["logprobs"], flags["logprobs_mode"]  # the command's own, which choose its columns
    manual = (ROOT / "docs/api.md").read_text()
    for name, option in OPTIONS.items():
        assert f"`{name}`" in manual
        assert (name in flags) == option.has_flag
        assert not option.has_flag or flags[name].help.startswith(option.help)


@pytest.mark.parametrize("name", ["constraint", "best_first"])
def test_a_dialects_own_options_are_no_fields(name):
    with pytest.raises(InvalidRequest, match="not supported"):
        params_of(**{name: True})
