"""An inline federation whose messages a test can watch, alter or lose."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field

from flwr.app import Error, Message

from silofit.deploy.custodian import OneStudy
from silofit_client.app import client_app
from silofit_client.gate.gate import Gate
from silofit_client.gate.policy import Policy
from silofit_client.gate.steps import OWN_REQUESTS
from silofit_client.site import Site
from silofit_client.tables.reading import Source
from silofit_common.crypto.keys import derive
from silofit_common.spec.job import make_job
from silofit_common.spec.study import UNNAMED, Study
from silofit_common.wire import flower
from silofit_common.wire.envelope import made_whole, parts_of
from silofit_server.grids.base import LOST
from silofit_server.grids.inline import InlineGrid
from silofit_server.session.progress import Progress
from silofit_server.study.folders import StudyFolder
from silofit_server.study.sites import ConnectedSites

SCREENING = {kind.route for kind in OWN_REQUESTS}


@dataclass
class Exchange:
    site: str
    route: str
    asked: dict  # with the pieces that were only named
    answered: dict
    size: int  # of the request and the answer, as they travelled


class Heard(Progress):
    def __init__(self):
        self.lines = []

    def say(self, message):
        self.lines.append(message)

    def __contains__(self, text):
        return any(text in line for line in self.lines)


def lost(message):
    return Message(Error(LOST, "its connection closed"), reply_to=message)


class Killed(BaseException):
    pass


def dying_after(count):
    """The server dies once this many answers have come."""
    remaining = iter(range(count))

    def meddle(site, message, answer):
        if next(remaining, None) is None:
            raise Killed
        return answer(message)

    return meddle


def approving_all(policy):
    return policy.model_copy(update={"require_approval": False})


@dataclass
class Wiring:
    """`meddle(site, message, answer)` returns the reply; `answer(message)` gives the site's own."""

    tables: dict
    policy: Policy = field(default_factory=Policy.unrestricted)
    policies: dict = field(default_factory=dict)
    kits: dict = field(default_factory=dict)
    meddle: object = None
    reverse: bool = False

    def __post_init__(self):
        self.log, self.heard, self.at_sites, self.complaints = [], Heard(), Heard(), []
        self.sites = {name: self._site(name) for name in self.tables}
        self.gates = {
            name: Gate(
                site=site, policy=approving_all(self.policies.get(name, self.policy)), complain=self.complaints.append
            )
            for name, site in self.sites.items()
        }
        app, self.contexts = client_app(lambda context: self.gates[context.node_config["name"]]), {}

        standing = {}

        def call(message, context):
            name = context.node_config["name"]
            self.contexts[name] = context

            def answer(asked):
                reply = flower.from_bytes(flower.to_bytes(app(flower.from_bytes(flower.to_bytes(asked)), context)))
                whole, pieces = made_whole(parts_of(asked), defaultdict(bytes, standing))
                standing.update(pieces)
                size = len(flower.to_bytes(asked)) + len(flower.to_bytes(reply))
                self.log.append(Exchange(name, asked.metadata.message_type, whole, parts_of(reply), size))
                return reply

            return self.meddle(name, message, answer) if self.meddle else answer(message)

        self.grid = InlineGrid(dict.fromkeys(self.tables, call))
        if self.reverse:
            pull = self.grid.pull_messages
            self.grid.pull_messages = lambda ids: pull(ids)[::-1]

    def _site(self, name):
        kit = self.kits.get(name)
        key = derive(kit.key_pem, "fingerprint") if kit else b""
        return Site(name=name, source=Source(self.tables[name]), kit=kit, digest_key=key, say=self.at_sites.say)

    def restart(self, name):
        """The site forgets all that a process would."""
        self.contexts[name].state.clear()
        self.sites[name].forget()

    def connected(self, wait=0.3, **given):
        return ConnectedSites(self.grid, len(self.tables), tuple(self.tables), wait, self.heard, **given)

    def folder(self, out=None, resume=False, **job):
        folder = StudyFolder(out, Study.of(make_job(**{"target": "y"} | job)), resume)
        self.store = folder.store(UNNAMED)
        return folder

    def fit(self, wait=0.3, stragglers=0.0, **job):
        with closing(self.folder(**job)) as folder:
            return folder.run(self.connected(wait, stragglers=stragglers), lambda job: None).results[UNNAMED]

    def session(self, **job):
        """The session of a job that the sites have approved and screened, before its first request."""
        connected = self.connected()
        connected.convene(self.folder(**job).study)
        return connected.seat(connected.session(UNNAMED, self.store))

    def sent_sums(self, site=None):
        """Whether any statistic has left, masked or not. The sums of a screening are none."""
        exchanges = (each for each in self.log if site in (None, each.site) and each.route not in SCREENING)
        return any({"sums", "masked"} & each.answered.keys() for each in exchanges)

    def approve_only(self, study):
        for gate in self.gates.values():
            gate.custodian = OneStudy(study, gate.site)

    def routes(self):
        return {each.route for each in self.log}

    def received(self):
        """Every byte that the server got.

        Keys and masks are random, so three or four letters turn up in them by chance. Search for a longer text.
        """
        return b"".join(piece for each in self.log for pieces in each.answered.values() for piece in pieces)


def fit_under_guards(files, **job):
    """The model that sites with the default policy give. Guards change the order of their batches."""
    return Wiring({path.stem: path for path in files}, Policy()).fit(**job)
