"""A site's part in one run over gRPC."""

from silofit_client.app import client_app
from silofit_client.connection import Connection, Dial
from silofit_client.site import Site
from silofit_common.console import Say
from silofit_common.protocol.survey import Finish


def serve_one_run(site: Site, dial: Dial, tell: Say) -> Finish:
    Connection(client_app(lambda context: site), dial, tell).serve(lambda: site.finished is not None)
    return site.finished or Finish(status=1)
