"""`noria serve`: the OpenAI-compatible server."""

import os
import re
import signal

from noria.commands.console import Console
from noria.commands.options import ReportOptions
from noria.commands.serving.options import API_KEY_VARIABLE, ServerOptions
from noria.commands.serving.starting import ServiceOptions, started
from noria.errors import Cancelled, needing_extra

DEFAULT_MAX_BODY = 16 << 20


def serve(server: ServerOptions, options: ServiceOptions, report: ReportOptions) -> None:
    """Serve /v1/chat/completions, /v1/completions, /v1/models and /health.

    The prompt, length and sampling options are the defaults of requests that leave them out.
    """
    from noria.commands.interrupts import stop_on_signals
    from noria.commands.opening import show_notices

    with needing_extra("serve"):
        from noria.commands.serving.exchange import Desk
        from noria.commands.serving.server import application, bind, is_loopback, serving

    console = Console(report.quiet, report.verbose)
    keys = [*server.api_keys, *filter(str.strip, [os.environ.get(API_KEY_VARIABLE, "")])]
    with bind(server.host, server.port) as listener, started(options, console) as intake:
        service, engine = intake.service, intake.service.engine
        engine.scheduler.paced = not engine.blueprint.plan.streams  # each chunk would read the experts again
        name = server.alias or re.sub(r"-\d{5}-of-\d{5}$", "", engine.blueprint.file.paths[0].stem)
        max_body = DEFAULT_MAX_BODY if server.max_body is None else server.max_body
        desk = Desk(intake, console, name, max_body, options.sharing.parallel + server.max_queue)
        if not keys and not is_loopback(listener):
            console.notice("there is no --api-key, so anyone who can reach this address can use the model")
        app = application(desk, keys, [origin.rstrip("/") for origin in server.origins], is_loopback(listener))
        host, port = listener.getsockname()[:2]
        with stop_on_signals(service.stop) as signals, serving(app, listener):
            console.report(f"serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            service.run(lambda: show_notices(engine.runtime, console))
    if signal.SIGINT in signals:
        raise Cancelled("cancelled")
