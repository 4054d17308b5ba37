from typing import Any

from requests_app.management.commands import pause
from requests_app.models import ModelControl
from requests_app.operations import pauses


class Command(pause.Command):
    help = "Lift one pause. Resuming everyone leaves the pauses of users, keys and engines in force."
    change = staticmethod(pauses.resume)
    unchanged = "That was not paused."

    def handle(self, *args: Any, **options: Any) -> None:
        super().handle(*args, **options)
        for control in (each for each in ModelControl.objects.order_by("model") if each.is_stopping):
            state, route = ("paused", "/resume") if control.is_paused else ("asleep", "/wake_up")
            self.stdout.write(f"The model {control} is still {state}. Use POST {route}, or the console's Models page.")
