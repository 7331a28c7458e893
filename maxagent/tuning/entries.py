"""Every call that tuning makes across the process boundary. The body of each entry runs in a child."""

from maxagent import sandbox
from maxagent.judge import preload_jax
from maxagent.tuning.protocol import Calls, KernelRequest, Survey, SurveyRequest, Trials


@sandbox.entry(preload=preload_jax)
def survey_kernel(request: SurveyRequest) -> Survey:
    from maxagent.tuning.worker import survey

    return survey.survey(request)


@sandbox.entry(preload=preload_jax)
def try_choices(request: KernelRequest) -> Trials:
    from maxagent.tuning.worker import trials

    return trials.try_choices(request)


@sandbox.entry(preload=preload_jax)
def record_calls(request: KernelRequest) -> Calls:
    from maxagent.tuning.worker import calls

    return calls.record_calls(request)
