"""The executor of a Flower app."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...workflow.executor import Executor

if TYPE_CHECKING:
    from ...workflow.context import Context


class FlowerExecutor(Executor):
    """The runner of an app's ClientApp. It imports `flwr` only when it is loaded.

    The ServerApp has a process of its own, which the host starts.
    """

    server_app: str
    """Where the ServerApp is, as "module:attribute"."""
    client_app: str

    _shares_modules = True  # as the nodes of Flower's own simulation do

    def load(self, ctx: Context) -> set[str]:
        from .running.client_app import ClientAppRunner

        self._runner = ClientAppRunner(self.client_app, ctx)
        return set()

    def _call(self, name: str, value: Any, ctx: Context) -> object:
        return self._runner.answer(value, ctx)
