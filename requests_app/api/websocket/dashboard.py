"""/ws/dashboard, which feeds the admin's home page. Its frames are not part of the public API."""

import asyncio
import itertools
from typing import Any

from channels.generic.websocket import AsyncWebsocketConsumer

from requests_app.api.websocket.credentials import UNAUTHORIZED, authenticate, identify
from requests_app.core import threads
from requests_app.core.errors import as_api_error
from requests_app.models.fields import compact_json
from requests_app.reporting import overview

FRAME_SECONDS = 1
HISTORY_EVERY = 5  # frames


class DashboardConsumer(AsyncWebsocketConsumer):
    channel_layer_alias = ""

    async def connect(self) -> None:
        await self.accept()
        self._feeding = asyncio.create_task(self._feed())

    async def disconnect(self, code: int) -> None:
        self._feeding.cancel()

    async def _feed(self) -> None:
        for number in itertools.count():
            try:
                await identify(self.scope)
                await self.send(compact_json(await threads.reports.run(self._frame, number % HISTORY_EVERY == 0)))
            except Exception as failure:
                error = as_api_error(failure)
                await self.send(compact_json({"error": error.to_json()}))
                if error.status in (401, 403):
                    await self.close(UNAUTHORIZED)
                    return
            await asyncio.sleep(FRAME_SECONDS)

    def _frame(self, with_history: bool) -> dict[str, Any]:
        authenticate(self.scope).require("view_request")
        return overview.present() | ({"history": overview.history()} if with_history else {})
