from requests_app.management.commands import pause
from requests_app.operations import pauses


class Command(pause.Command):
    help = "Lift one pause. Resuming everyone leaves the pauses of users, keys and engines in force."
    change = staticmethod(pauses.resume)
    unchanged = "That was not paused."
