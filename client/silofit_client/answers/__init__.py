"""Everything that a site will compute for a server. A request that is not in ANSWERS has no effect."""

from collections.abc import Callable
from typing import Any

from silofit_client.answers import crossing, evaluation, exact, keys, matching, scoring, survey, teaching, training
from silofit_client.answers.answer import Answer
from silofit_client.site import Site
from silofit_common.protocol import joined as j
from silofit_common.protocol import masking as m
from silofit_common.protocol import survey as s
from silofit_common.protocol import training as t
from silofit_common.protocol.request import Request

ANSWERS: dict[type[Request], Callable[[Site, Any], Answer]] = {
    s.Identify: survey.identify,
    s.Hello: survey.hello,
    s.Declare: survey.declare,
    s.Verify: survey.verify,
    s.Means: survey.means,
    s.Spread: survey.spread,
    s.Below: survey.below,
    s.Finish: survey.finish,
    t.Curvature: training.curvature,
    t.Measure: training.measure,
    t.Train: training.train_locally,
    t.Gram: exact.gram,
    t.Newton: exact.newton,
    t.Trials: exact.trials,
    t.Evaluate: evaluation.evaluate,
    m.NewKey: keys.new_key,
    m.Unmask: keys.unmask,
    m.Recover: keys.recover,
    j.Agree: matching.agree_on_secret,
    j.Hashes: matching.hashes,
    j.Match: matching.match,
    j.Cross: crossing.cross,
    j.Teach: teaching.teach,
    j.Learn: teaching.learn,
    j.Score: scoring.score,
}
