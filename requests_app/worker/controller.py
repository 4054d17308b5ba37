"""Reads what operators want of an engine, passes that to its model loop, and notes in its row how far it has come."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.conf import settings
from django.db import transaction

from inference.interface.control import SLEEP, DesiredState, Reached, Version
from requests_app.core.database import CompiledQuery
from requests_app.lifecycle import adapters, controls
from requests_app.models import Adapter, ModelControl, Process, WeightVersion
from requests_app.models.controls import Load
from requests_app.worker.copies import Copies
from requests_app.worker.mailbox import EngineMailbox


class Controller:
    """Until its model loop runs, an engine makes no token. It then reaches the state before it claims anything."""

    def __init__(self, engine: Process, mailbox: EngineMailbox) -> None:
        self._engine, self._mailbox = engine, mailbox
        self._may_claim = False
        self.fault: str | None = None  # why it cannot serve the version that it should
        self._has_loop = self._has_reached_once = False
        self._control = ModelControl(model=engine.model)
        self._versions: dict[str, WeightVersion] = {}  # by state: the one that is served, and one that is loading
        self._adapters: dict[int, Adapter] = {}
        self._serial_query = CompiledQuery(ModelControl.objects.filter(model=engine.model).values_list("serial"))
        self._copies = Copies(self.look_again)
        self._must_look = self._must_read = True
        self._is_flushing = False  # it has halted, and its last output is still to be committed
        self._sent: DesiredState | None = None
        self._sent_for = 0  # the serial of the control that it was made from
        self._seen: Reached | None = None
        self._written: dict[str, Any] = {}

    # Other threads call these.

    def start(self) -> None:
        """The model loop runs, and can be given a desired state."""
        self._has_loop = self._must_read = True
        self.look_again()

    def look_again(self) -> None:
        self._must_look = True
        self._mailbox.worker_wake.set()

    # The worker calls these.

    @property
    def is_due(self) -> bool:
        return self._must_look or self._must_read or self._is_flushing or self._mailbox.reached is not self._seen

    @property
    def may_claim(self) -> bool:
        return self._may_claim and (self._has_reached_once or not self._has_loop)

    @property
    def last_request(self) -> int | None:
        """While a pause waits for requests to end, the primary key of the last that may be claimed."""
        return self._control.last_to_finish

    @property
    def has_work(self) -> bool:
        """Whether a load waits for an engine that has its model in memory."""
        return any(load.state == Load.State.LOADING for load in self._loads)

    def poll(self) -> None:
        """Has the next review look at the database, in case a notice was lost."""
        self._must_look = True

    def adapter_key(self, pk: int | None) -> str | None:
        """The name that the model loop has for an adapter."""
        return None if pk is None else (folder.name if (folder := self._folder(self._adapters.get(pk))) else "")

    def review(self, is_flushed: Callable[[], bool]) -> bool:
        """Returns whether it may now claim what it could not before."""
        reached, has_loop = self._mailbox.reached, self._has_loop
        self._seen = reached
        before = self.may_claim, self._engine.held_adapters, self.last_request
        if self._must_look or self._must_read:
            self._must_look = False
            self._look()
        if has_loop:
            self._copies.review([load for load in self._loads if self._fits(load)])
            self._send()
        self._note(self._follow(reached, is_flushed) if has_loop else self._without_loop())
        return before != (self.may_claim, self._engine.held_adapters, self.last_request)

    @property
    def _loads(self) -> list[Load]:
        return [*self._versions.values(), *self._adapters.values()]

    @property
    def _is_settled(self) -> bool:
        return self._control.last_to_finish is None and all(each.state == Load.State.SERVED for each in self._loads)

    def _look(self) -> None:
        model = self._engine.model
        if not self._is_settled:
            controls.settle(model)
        [[serial]] = self._serial_query.run() or [[0]]
        if serial != self._control.serial or self._must_read or not self._is_settled:
            self._must_read, earlier = False, {load.key for load in self._loads}
            control = ModelControl.objects.filter(model=model).first() or ModelControl(model=model)
            versions = WeightVersion.objects.filter(model=model, ended_at=None) if serial else ()
            self._versions = {each.state: each for each in versions}
            self._adapters = {each.pk: each for each in adapters.wanted(model)} if serial else {}
            self._control = control
            if earlier - {load.key for load in self._loads}:
                self._copies.discard_unused()

    def _fits(self, load: Load) -> bool:
        """A version is for one revision, so an engine that is started from other files keeps their weights."""
        return not isinstance(load, WeightVersion) or load.revision_id == self._engine.revision_id

    def _folder(self, load: Load | None) -> Any:
        return load and self._copies.folders.get(load.key)

    def _version(self, state: str) -> Version | None:
        if (load := self._versions.get(state)) and load.key in self._copies.folders:
            return Version(load.key, load.name, self._folder(load))
        return None

    @property
    def _missing_version(self) -> WeightVersion | None:
        """The one that it should serve, unless this machine has its files."""
        load = self._versions.get(Load.State.SERVED)
        return load if load and self._fits(load) and load.key not in self._copies.folders else None

    def _send(self) -> None:
        control, folders = self._control, filter(None, map(self._folder, self._adapters.values()))
        desired = DesiredState(
            serial=self._sent.serial if self._sent else 0,
            scratch=settings.REINS_DATA_DIR / "sleep",
            is_halted=control.is_halted or bool(self._missing_version),
            sleep_level=(control.is_halted and control.sleep_level) or 0,
            cache_resets=control.cache_resets,
            weights=self._version(Load.State.SERVED),
            candidate=self._version(Load.State.LOADING),
            adapters={folder.name: folder for folder in folders},
        )
        # An engine that has failed to sleep or to wake tries again when it is asked again.
        if desired != self._sent or control.serial != self._sent_for:
            self._sent, self._sent_for = replace(desired, serial=desired.serial + 1), control.serial
            self._mailbox.want(self._sent)

    def _without_loop(self) -> dict[str, Any]:
        self._may_claim = not self._control.is_halted
        return {"control_serial": self._control.serial, "outcomes": None, "halt": self._halt(False)}

    def _follow(self, reached: Reached | None, is_flushed: Callable[[], bool]) -> dict[str, Any]:
        """Returns the fields for its row."""
        assert self._sent
        outcomes = {load.key: found for load in self._loads if (found := self._outcome(load, reached)) is not None}
        self._engine.held_adapters = [pk for pk, each in self._adapters.items() if outcomes.get(each.key) == ""]
        for each in self._adapters.values():
            if outcomes.get(each.key) and each.state != Load.State.LOADING:
                adapters.fail_if_unservable(each, f"Cannot load the adapter {each.name}: {outcomes[each.key]}.")
        served = self._versions.get(Load.State.SERVED)
        cause = served and self._fits(served) and outcomes.get(served.key)
        self.fault = f"Cannot load the version {served} from {served.path}: {cause}." if served and cause else None

        has_reached = reached is not None and reached.serial == self._sent.serial
        self._has_reached_once |= has_reached
        is_asleep = bool(reached and reached.is_asleep)
        # While a change is under way it goes on claiming, since its loop holds whatever it cannot run yet.
        self._may_claim = not (self._sent.is_halted or is_asleep or self.fault)
        self._is_flushing = has_reached and self._sent.is_halted and not is_flushed()
        if not (reached and has_reached) or self._is_flushing or (self._missing_version and not self.fault):
            return {"outcomes": outcomes}
        outcomes |= {SLEEP: reached.outcomes[SLEEP]} if reached.outcomes.get(SLEEP) else {}
        return {"control_serial": self._control.serial, "outcomes": outcomes, "halt": self._halt(is_asleep)}

    def _outcome(self, load: Load, reached: Reached | None) -> str | None:
        if not self._fits(load):
            return "it is for other files than those that an engine was started from"
        if load.key not in self._copies.folders:
            return self._copies.errors.get(load.key)
        key = self._folder(load).name if isinstance(load, Adapter) else load.key
        return reached.outcomes.get(key) if reached else None

    def _halt(self, is_asleep: bool) -> str | None:
        if is_asleep or (self._control.is_halted and self._control.sleep_level == 0):
            return Process.Halt.SLEEPING
        return Process.Halt.PAUSED if self._control.is_halted else None

    def _note(self, fields: dict[str, Any]) -> None:
        if fields.items() <= self._written.items():
            return
        with transaction.atomic():
            Process.objects.filter(pk=self._engine.pk).update(**fields)
        self._written |= fields
        if not self._is_settled:
            self.look_again()
