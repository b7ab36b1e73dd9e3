"""The Flower ServerApp. Every runtime runs this one."""

from collections.abc import Callable

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from silofit_common.model import ModelFile
from silofit_common.protocol import flower
from silofit_server.run import run
from silofit_server.session import Setup


def server_app(setup_of: Callable[[Context], Setup], receive: Callable[[ModelFile], None]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        receive(run(grid, setup_of(context)))

    return app


def serve(grid: Grid, setup: Setup) -> ModelFile:
    """Run the app on one of our own Grids."""
    models: list[ModelFile] = []
    server_app(lambda context: setup, models.append)(
        grid, Context(flower.RUN_ID, flower.SERVER_NODE, {}, RecordDict(), {})
    )
    return models[0]
