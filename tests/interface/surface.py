"""The public interface as lines of text. An addition gives new lines and changes no old one."""

import dataclasses
import inspect
import logging
import re

from distributed import LocalCluster
from prometheus_client.parser import text_string_to_metric_families

import jfmerge
from jfmerge.batch.settings import BatchSettings
from jfmerge.cli.app import app
from jfmerge.cluster.local_workers import LOOPBACK
from jfmerge.pipeline import settings
from jfmerge.pipeline.tables import DataSets, Frames, MergedDataSet, ScaledObservations
from jfmerge.records.rows import COLUMNS, REQUIRED_COLUMNS
from tests.helpers import ROOT
from tests.monitoring.watched import fetch

# Users get the other classes from jfmerge, so their constructors are free to change.
MADE_BY_USERS = ("Geometry", "Reflections", "Sweep")
PROTOCOLS = ("__enter__", "__exit__", "__len__", "_repr_html_", "_ipython_display_")
# Only jfmerge's own modules call the first, and only its own page fetches the second.
INTERNAL = ("Reflections.reading", "/jfmerge/overview", "/jfmerge.*")
KEYWORDS = {
    "run": settings.OPTION_NAMES,
    "ingest": settings.INGEST_OPTION_NAMES,
    "mask": settings.MASK_OPTION_NAMES,
    "place": settings.SEARCH_OPTION_NAMES,
    "refine": settings.REFINE_OPTION_NAMES,
    "Reflections": COLUMNS,
}


def call_lines(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind != p.VAR_KEYWORD]
    required = [p.name for p in named if p.default is p.empty]
    required += REQUIRED_COLUMNS if name == "Reflections" else ()
    yield f"{name}() needs {', '.join(required) or 'nothing'}"
    for number, each in enumerate(parameters, 1):
        if each.kind == each.VAR_KEYWORD:
            yield from [f"{name}({key}=)" for key in KEYWORDS.get(name, ())] or [f"{name}(**)"]
            continue
        default = "" if each.default is each.empty else f"={each.default}"
        place = "" if each.kind == each.KEYWORD_ONLY else f" at {number}"
        yield f"{name}({each.name}{default}){place}"


def class_lines(name, kind):
    # Attributes that a constructor sets do not show in the class.
    members = {*vars(kind), *re.findall(r"self\.(\w+)(?:: \w+)? = ", inspect.getsource(kind))}
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    for member in members:
        if member in PROTOCOLS or (member[0] != "_" and f"{name}.{member}" not in INTERNAL):
            found = getattr(kind, member, None)
            if inspect.isfunction(found) and member not in PROTOCOLS:
                yield from call_lines(f"{name}.{member}", found)
            else:
                yield f"{name}.{member}"


def python_lines():
    for name in jfmerge.__all__:
        found = getattr(jfmerge, name)
        if not inspect.isclass(found) or name in MADE_BY_USERS:
            yield from call_lines(name, found)
        if inspect.isclass(found) and issubclass(found, Exception):
            base = found.__base__.__name__
            yield f"{name}({base}) has exit_code {found.exit_code} and fault {found.fault}"
        elif inspect.isclass(found):
            yield from class_lines(name, found)
    yield from class_lines("Result.merged", MergedDataSet)
    yield from class_lines("Result.data_sets", DataSets)
    yield from class_lines("Result.observations", ScaledObservations)
    yield from class_lines("Result.frames", Frames)
    yield from (name for name in dir(jfmerge) if name not in jfmerge.__all__)


def commands(command=app, name="jfmerge"):
    """Each with the words that call it."""
    yield name, command
    for word in command.list_commands(None) if hasattr(command, "list_commands") else ():
        yield from commands(command.get_command(None, word), f"{name} {word}")


def command_lines():
    for name, command in commands():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        # An argument's name means nothing to a caller.
        labels = {each.name: f"argument {n}" for n, each in enumerate(arguments, 1)}
        required = [labels.get(each.name, each.opts[0]) for each in command.params if each.required]
        yield f"{name} needs {', '.join(required) or 'nothing'}"
        for each in command.params:
            is_switch = getattr(each, "is_flag", False)
            values = "" if is_switch else " X..." if each.nargs < 0 else " X" * each.nargs
            usual = each.to_info_dict()["default"]
            default = "" if usual in (None, False) else f" (default {usual})"
            spellings = [labels[each.name]] if each in arguments else each.opts
            for spelling in (*spellings, *each.secondary_opts):
                yield f"{name} {spelling}{values}{default}"
                if each.multiple:
                    yield f"{name} {spelling} may be repeated"


def setting_lines():
    for field in dataclasses.fields(BatchSettings):
        if field.name != "job":
            yield f"batch key {field.name} = {field.default!r}"
    for path in (ROOT / "jfmerge").rglob("*.py"):
        yield from re.findall(r"\bJFMERGE_[A-Z_]+", path.read_text(encoding="utf-8"))


def http_lines():
    """As a real scheduler serves them."""
    with (
        LocalCluster(n_workers=0, silence_logs=logging.CRITICAL, **LOOPBACK) as local,
        jfmerge.connect(local.scheduler_address),
    ):
        server = f"http://127.0.0.1:{local.scheduler.http_server.port}"
        for host in local.scheduler.http_application.default_router.rules:
            for rule in host.target.rules:
                route = rule.matcher.regex.pattern.removesuffix("$")
                if rule.target.__module__.startswith("jfmerge.") and route not in INTERNAL:
                    assert fetch(server + route)
                    yield f"GET {route}"
        for family in text_string_to_metric_families(fetch(f"{server}/metrics")):
            if family.name.startswith("jfmerge_"):
                yield f"{family.type} {family.name}"
                for sample in family.samples:
                    yield from (f"{sample.name}{{{k}={v}}}" for k, v in sample.labels.items())


PARTS = {
    "python": python_lines,
    "commands": command_lines,
    "settings": setting_lines,
    "http": http_lines,
}
