"""/api/teams/ and /api/prices/."""

import re
from typing import Annotated, Any, ClassVar

from django.db.models import QuerySet
from django.http import HttpResponseBase
from pydantic import AfterValidator, Field
from rest_framework import serializers
from rest_framework.response import Response

from requests_app.api.aborts import PRINTABLE, Name, NoteBody
from requests_app.api.base import ApiView
from requests_app.api.control import pages
from requests_app.api.control.filters import StrictFilters
from requests_app.api.control.limits import LimitsBody, TokenPrice, lifted_by
from requests_app.api.control.serializers import AmountField, LimitsSerializer
from requests_app.api.schemas import BOOLEAN, PAGING, TEXT, named, obj, operation, page, results
from requests_app.api.validation import Length
from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import writer
from requests_app.models import Price, Team
from requests_app.models.teams import LIMITS
from requests_app.operations import teams
from requests_app.reporting import usage

UserName = Annotated[str, Length(150, least=1), PRINTABLE]
_DELETED = obj(id=TEXT, deleted=BOOLEAN)


def _check_name(name: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_-]{1,64}", name):
        raise ValueError(f"may have 1 to 64 letters, digits, hyphens and underscores, not {quoted(name)}")
    return name


class TeamChangeBody(LimitsBody):
    refuses_null: ClassVar[tuple[str, ...]] = ("members", "admins")

    members: list[UserName] | None = Field(None, max_length=limits.TEAM_MEMBERS, fail_fast=True)
    admins: list[UserName] | None = Field(None, max_length=limits.TEAM_MEMBERS, fail_fast=True)


class NewTeamBody(TeamChangeBody):
    refuses_null = ()

    name: Annotated[str, AfterValidator(_check_name)]


class PriceBody(NoteBody):
    model: Name
    input: TokenPrice
    output: TokenPrice
    cached_input: TokenPrice = None


class TeamSerializer(LimitsSerializer):
    id = serializers.CharField(source="name")
    members = serializers.ListField(child=serializers.CharField())
    admins = serializers.ListField(child=serializers.CharField())
    spent_this_month = serializers.CharField()

    class Meta:
        model = Team
        fields = ["id", "name", "created_at", "members", "admins", *LIMITS, "spent_this_month"]

    def to_representation(self, team: Any) -> Any:
        vars(team).update(teams.people(dict(team.memberships.values_list("user__username", "is_admin"))))
        team.spent_this_month = usage.cost_this_month("team", team.pk, team.name)
        return super().to_representation(team)


class PriceSerializer(serializers.ModelSerializer):
    input = AmountField()
    output = AmountField()
    cached_input = AmountField(source="for_cached_input")

    class Meta:
        model = Price
        fields = ["model", *teams.PRICES]


class TeamsView(ApiView):
    @operation("list_teams", "List teams", page(named("Team")), filters=StrictFilters, query=PAGING)
    def get(self, request: Any) -> HttpResponseBase:
        rows = StrictFilters.read(request.query_params, _managed(self.caller, "view_team"), pages.PARAMETERS).qs
        return pages.page(rows, request, pages.serialized(rows, TeamSerializer), at_once=10)

    @operation("create_team", "Make a team", named("Team"), NewTeamBody, {"name": "research"}, status=201)
    def post(self, request: Any) -> Response:
        self.caller.require("change_team")
        values = NewTeamBody.read(self.read_body()).given()
        name, actor = values.pop("name"), self.caller.as_actor(values.pop("note", ""))
        return Response(TeamSerializer(writer.submit(teams.create, name, values, actor).result()).data, status=201)


class TeamView(ApiView):
    @operation("read_team", "Describe a team", named("Team"))
    def get(self, request: Any, public_id: str) -> Response:
        return Response(TeamSerializer(find_team(self.caller, public_id, "view_team")).data)

    @operation(
        "change_team", "Change a team; null lifts a limit", named("Team"), TeamChangeBody, {"budget_per_month": "50"}
    )
    def patch(self, request: Any, public_id: str) -> Response:
        team = find_team(self.caller, public_id, "change_team")
        values = TeamChangeBody.read(body := self.read_body()).given()
        actor = self.caller.as_actor(values.pop("note", ""))
        writer.submit(teams.change, team, lifted_by(body) | values, actor).result()
        team.refresh_from_db()
        return Response(TeamSerializer(team).data)

    @operation("delete_team", "Delete a team that has never had a key", _DELETED)
    def delete(self, request: Any, public_id: str) -> Response:
        self.caller.require("change_team")
        team, note = find_team(self.caller, public_id, "change_team"), NoteBody.read(self.read_body(empty={})).note
        writer.submit(teams.delete, team, self.caller.as_actor(note)).result()
        return Response({"id": public_id, "deleted": True})


class PricesView(ApiView):
    @operation("list_prices", "List the prices", results(named("Price")))
    def get(self, request: Any) -> Response:
        self.caller.require_no_token()
        return Response({"results": PriceSerializer(Price.objects.order_by("model"), many=True).data})

    @operation(
        "set_price",
        "Set a model's price",
        named("Price"),
        PriceBody,
        {"model": "MODEL", "input": "0.15", "output": "0.60"},
        status=201,
    )
    def post(self, request: Any) -> Response:
        self.caller.require("change_price")
        values = PriceBody.read(self.read_body()).given()
        model, actor = values.pop("model"), self.caller.as_actor(values.pop("note", ""))
        return Response(PriceSerializer(writer.submit(teams.set_price, model, values, actor).result()).data, status=201)


class PriceView(ApiView):
    @operation("delete_price", "Remove a model's price", _DELETED)
    def delete(self, request: Any, name: str) -> Response:
        self.caller.require("change_price")
        if not Price.objects.filter(model=teams.priced_name(name)).exists():
            raise ApiError("not_found", f"The model {quoted(name)} has no price.")
        actor = self.caller.as_actor(NoteBody.read(self.read_body(empty={})).note)
        writer.submit(teams.set_price, name, None, actor).result()
        return Response({"id": name, "deleted": True})


def find_team(caller: Caller, name: str, permission: str, param: str | None = None) -> Team:
    """The team, if the caller has the permission or is one of its admins. `param` is the field that names it."""
    managed = _managed(caller, permission)
    if name.isprintable() and (team := managed.filter(name=name).first()):
        return team
    if param and not caller.can(permission):
        raise ApiError("permission_denied", f"You are not an admin of a team {quoted(name)}.", param)
    raise ApiError("invalid_value" if param else "not_found", f"There is no team {quoted(name)}.", param)


def _managed(caller: Caller, permission: str) -> QuerySet[Team]:
    if not caller.teams:
        caller.require(permission)
    return Team.objects.all() if caller.can(permission) else Team.objects.filter(pk__in=caller.teams)
