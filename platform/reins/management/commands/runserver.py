from django.core.management import BaseCommand


class Command(BaseCommand):
    help = "Django's development server would run no engine, and notice no disconnect. Run `reins serve`."

    def run_from_argv(self, argv: list[str]) -> None:
        raise SystemExit(self.help)
