"""The pages for the models that Reins runs itself, and for their adapters. The lists show how far a change has come."""

from collections.abc import Callable, Sequence
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from requests_app.admin.actions import ActionsAdmin, row_action
from requests_app.admin.formats import counted, format_second
from requests_app.admin.forms import NoteForm
from requests_app.admin.pages import caller_of, column, granted_by, in_words, render
from requests_app.api.control.adapters import begin_load
from requests_app.api.control.training import begin_update, version_of
from requests_app.auth.callers import Actor, Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent
from requests_app.models import Adapter, ModelControl, Process, WeightVersion
from requests_app.models.fields import printable
from requests_app.operations import adapters, controls
from requests_app.reporting.models import model_states

LIVE_REQUESTS = [("keep", "Keep them, with their streams open"), ("wait", "Let them finish first")]
_STATUS = '<span class="status {0}">{0}</span><div class="fault">{1}</div>'


def _text(most: int, **options: Any) -> forms.RegexField:
    return forms.RegexField(r"^[^\x00-\x1f\x7f]+\Z", max_length=most, strip=True, **options)


class HaltForm(NoteForm):
    field_order = ["mode"]

    mode = forms.ChoiceField(choices=LIVE_REQUESTS, label="Live requests")


class UpdateForm(NoteForm):
    field_order = ["model_path", "weight_version"]

    model_path = _text(
        limits.PATH_LENGTH, label="Folder", help_text="With safetensors files, on the engines' machines."
    )
    weight_version = _text(limits.NAME_LENGTH, required=False, label="Version", help_text="By default, a number.")


class AdapterForm(NoteForm):
    field_order = ["model", "lora_name", "lora_path", "load_inplace"]

    model = forms.ChoiceField(choices=lambda: [(each.model, each.model) for each in _running()], label="Base model")
    lora_name = _text(limits.NAME_LENGTH, label="Name", help_text="Callers give it as their `model`.")
    lora_path = _text(limits.PATH_LENGTH, label="Folder", help_text="On the engines' machines, or a Hugging Face id.")
    load_inplace = forms.BooleanField(required=False, label="Replace the adapter of this name")


def _running() -> Any:
    engines = Process.objects.engines().shared().recent()
    return ModelControl.objects.filter(model__in=engines.values("model")).order_by("model")


def _may(permission: str) -> Callable[[Caller, Any], bool]:
    return lambda caller, row: caller.can(permission)


class _ChangingAdmin(ActionsAdmin):
    list_display_links = None

    def _ask(
        self, http: HttpRequest, kind: type[NoteForm], change: Callable[[dict[str, Any], Actor], str], **page: Any
    ) -> HttpResponse:
        """`change` returns the report."""
        form = kind(http.POST if http.method == "POST" else None)
        if form.is_valid():
            try:
                return self.done(http, change(form.cleaned_data, caller_of(http).as_actor(form.cleaned_data["note"])))
            except ApiError as error:
                form.add_error(error.param if error.param in form.fields else None, in_words(error, form))
        return render(http, "form", 400 if form.errors else 200, form=form, back=self.list_url(http), **page)


@admin.register(ModelControl)
class ModelControlAdmin(_ChangingAdmin):
    list_display = ["name", "condition", "version", "links"]
    fields = ["name", "condition", "version"]
    empty_text = "No model generates on an engine of Reins."
    has_view_permission = granted_by("view_engine")

    name = column("model", "model")

    def get_queryset(self, request: HttpRequest) -> Any:
        return _running()

    def prepare_rows(self, request: HttpRequest, rows: Sequence[Any]) -> None:
        super().prepare_rows(request, rows)
        states = model_states()
        for row in rows:
            row.engines = states.get(row.model)

    @admin.display(description="state")
    def condition(self, control: Any) -> str:
        state, _, error = control.engines or ("stopped", None, None)
        waits = "It stops once its requests have ended." if control.last_to_finish is not None else ""
        return format_html(_STATUS, state, printable(error) or waits)

    @admin.display(description="version of the weights")
    def version(self, control: ModelControl) -> str:
        newest, remark = WeightVersion.objects.filter(model=control.model).last(), ""
        if newest and newest.state == WeightVersion.State.LOADING:
            remark = f"Loading {newest.name}."
        elif newest and newest.error:
            remark = f"{newest.name} was refused: {newest.error}."
        return format_html('{}<div class="fault">{}</div>', printable(version_of(control.model)), printable(remark))

    @row_action("Pause", _may("pause"), lambda control: not control.is_paused)
    def pause_row(self, request: HttpRequest, control: ModelControl) -> HttpResponse:
        def pause(values: dict[str, Any], actor: Actor) -> str:
            write_urgent(controls.pause, control.model, values["mode"], False, actor)
            return f"Pausing {control}."

        lead = f"{control} makes no more tokens until it is resumed. New calls wait in its queue."
        return self._ask(request, HaltForm, pause, title="Pause this model", verb="Pause", lead=lead)

    @row_action("Resume", _may("pause"), lambda control: control.is_paused)
    def resume_row(self, request: HttpRequest, control: ModelControl) -> HttpResponse:
        return self._confirm(request, control, controls.resume, "Resume", "Resumed {}.", "Its requests go on.")

    @row_action("Sleep", _may("pause"), lambda control: control.sleep_level is None)
    def sleep_row(self, request: HttpRequest, control: ModelControl) -> HttpResponse:
        def sleep(values: dict[str, Any], actor: Actor) -> str:
            write_urgent(controls.sleep, control.model, values["mode"], 1, actor)
            return f"Putting {control} to sleep."

        lead = f"{control} frees its device's memory, and makes no tokens until it is woken. New calls wait."
        return self._ask(request, HaltForm, sleep, title="Put this model to sleep", verb="Sleep", lead=lead)

    @row_action("Wake", _may("pause"), lambda control: control.sleep_level is not None)
    def wake_row(self, request: HttpRequest, control: ModelControl) -> HttpResponse:
        return self._confirm(request, control, controls.wake, "Wake", "Waking {}.", "It takes its memory again.")

    @row_action("Clear the cache", _may("pause"))
    def reset_row(self, request: HttpRequest, control: ModelControl) -> HttpResponse:
        lead, report = "Its running requests compute their prompts again, and go on.", "Clearing the cache of {}."
        return self._confirm(request, control, controls.reset_cache, "Clear the cache", report, lead)

    @row_action("Update the weights", _may("change_weights"))
    def update_row(self, request: HttpRequest, control: ModelControl) -> HttpResponse:
        def update(values: dict[str, Any], actor: Actor) -> str:
            version = begin_update(control.model, values["model_path"], values["weight_version"], True, actor)
            return f"The engines of {control} are checking the version {version}. This list shows the outcome."

        lead = f"Every engine of {control} loads these weights, if all of them can. Live requests go on under them."
        return self._ask(request, UpdateForm, update, title="Update the weights", verb="Update", lead=lead)

    def _confirm(
        self, http: HttpRequest, control: ModelControl, change: Any, verb: str, report: str, lead: str
    ) -> HttpResponse:
        def run(values: dict[str, Any], actor: Actor) -> str:
            write_urgent(change, control.model, actor)
            return report.format(control)

        return self._ask(http, NoteForm, run, title=verb, lead=f"This is for {control}. {lead}")


@admin.register(Adapter)
class AdapterAdmin(_ChangingAdmin):
    list_display = ["adapter", "base", "condition", "source", "since", "links"]
    fields = ["adapter", "base", "condition", "source", "since"]
    ordering = ["-id"]
    empty_text = "No LoRA adapter has been loaded."
    has_view_permission = granted_by("view_engine")
    has_add_permission = granted_by("change_adapter")

    adapter = column("name", "name")
    base = column("model", "base model")
    source = column("path", "from")
    since = column("created_at", "loaded", format_second)

    @admin.display(description="state")
    def condition(self, adapter: Adapter) -> str:
        return format_html(_STATUS, adapter.state, printable(adapter.error) or "")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        def load(values: dict[str, Any], actor: Actor) -> str:
            names = "lora_name", "lora_path", "model", "load_inplace"
            adapter = begin_load(*(values[name] for name in names), actor)  # type: ignore[call-arg]
            return f"The engines of {adapter.model} are loading {adapter}. This list shows the outcome."

        caller_of(request).require("change_adapter")
        lead = "A peft adapter becomes a model of its own, once every engine of its base model has it."
        return self._ask(request, AdapterForm, load, title="Load an adapter", verb="Load", lead=lead)

    @row_action("Unload", _may("change_adapter"), lambda adapter: not adapter.ended_at)
    def unload_row(self, request: HttpRequest, adapter: Adapter) -> HttpResponse:
        def unload(values: dict[str, Any], actor: Actor) -> str:
            if adapter.ended_at:
                raise ApiError("conflict", "This adapter has been unloaded or replaced meanwhile.")
            live = write_urgent(adapters.unload, adapter.name, actor)
            return f"Unloaded {adapter}." + f" {counted(live, 'live request')} will still finish." * bool(live)

        lead = f"New calls for {adapter} are refused. Its live requests still finish."
        return self._ask(request, NoteForm, unload, title="Unload this adapter", verb="Unload", lead=lead)
