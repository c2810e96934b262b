"""Has a process of its own fill Numba's cache, since compiling leaves 125 MB behind that is never freed."""

import logging
import sys
from contextlib import closing
from pathlib import Path

from numba.core import event

from infra.processes import Child
from producer.encoding.encoder import compile_encoder

log = logging.getLogger(__name__)


class _NotCachedError(Exception):
    pass


class _RefuseToCompile(event.Listener):  # type: ignore[misc]
    def on_start(self, _: event.Event) -> None:
        raise _NotCachedError

    def on_end(self, _: event.Event) -> None:
        pass


def load_kernels(state: Path) -> None:
    try:
        with event.install_listener("numba:compile", _RefuseToCompile()):
            compile_encoder()
    except _NotCachedError:
        log.info("Compiling the encoder, once")
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(Child("The compiler", [sys.executable, "-P", "-m", __name__], state / "compile.log")) as child:
            child.process.wait()
        compile_encoder()


if __name__ == "__main__":
    compile_encoder()
