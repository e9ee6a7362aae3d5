"""The text of `help`, made from the declarations."""

import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from memscope_mcp.errors import quoted, suggestion
from memscope_mcp.extensions.help_search import Entry, ranked
from memscope_mcp.extensions.jobs import FAILING, JOBS
from memscope_mcp.extensions.registry import Registry
from memscope_mcp.extensions.topics import EXAMPLE_SETTING, TOPICS
from memscope_mcp.lua.declaration import Declaration, declaration_of
from memscope_mcp.lua.engine import Function

ALL_TOPICS = {**JOBS, **TOPICS}

_OTHERS = "others"
_MATCHES_SHOWN = 12


class Manual:
    def __init__(self, registry: Registry, functions: Mapping[str, Function], bundled: Mapping[str, str]) -> None:
        self._extensions = registry.extensions
        self._functions = functions
        self._absent = {
            name: f"{name}: {summary}. This plugin is not installed. The user can run "
            f"`memscope-mcp install-plugin {name}`, and restart the server."
            for name, summary in bundled.items()
            if name not in self._extensions
        }

    def page(self, subject: str) -> str:
        subject = subject.strip().removesuffix("()")
        if not subject:
            return self._index()
        if subject.casefold() == _OTHERS and _OTHERS not in (*self._extensions, *self._functions):
            return self._others()
        topics = [*self._extensions, *ALL_TOPICS]
        for spelling in (str, str.casefold):
            pages = [self._topic(name) for name in dict.fromkeys(topics) if spelling(name) == spelling(subject)]
            pages += [self._function(name) for name in self._functions if spelling(name) == spelling(subject)]
            pages += [line for name, line in self._absent.items() if spelling(name) == spelling(subject)]
            if pages:
                return "\n\n".join(pages)
        found = "\n\n".join(self._search(subject))
        may_be_mistyped = " " not in subject and subject.casefold() not in found.casefold()
        nearest = suggestion(subject, [*topics, *self._functions]) if may_be_mistyped else ""
        return f"Nothing is called {quoted(subject)}.{nearest}\n\n{found or 'help() lists the topics.'}"

    def _search(self, question: str) -> list[str]:
        """Return lists of the topics and functions that fit, and the whole page of the best topic."""
        functions = [
            Entry(name, self._summary(name), self._described(name)[1])
            for name in self._functions
            if not self._is_alias(name)
        ]
        topics, functions = ranked(question, self._topic_entries()), ranked(question, functions)
        parts = [_lines("Topics that fit", topics), _lines("Functions that fit", functions)]
        if topics and (best := topics[0].name) in ALL_TOPICS:
            parts.append(f"This is help('{best}'):\n{self._topic(best)}")
        return list(filter(None, parts))

    def _topic_entries(self) -> Iterator[Entry]:
        for name, topic in ALL_TOPICS.items():
            if topic.summary:
                yield Entry(name, f"help('{name}'): {topic.summary}", self._topic(name))
        for name, extension in self._extensions.items():
            if not extension.is_core:
                yield Entry(name, f"help('{name}'): {extension.description}", extension.instructions)
        for name, line in self._absent.items():
            yield Entry(name, line, "")

    def _index(self) -> str:
        parts = [
            "help(topic) gives a recipe, help(name) one function, and help('a question') searches. "
            f"{FAILING} Leaving out a required argument ends it too."
        ]
        parts += [_listed(name, job.summary, job.functions) for name, job in JOBS.items()]
        parts += [_listed(name, topic.summary, ()) for name, topic in TOPICS.items() if topic.summary]
        parts.append(f"{_OTHERS}: All other functions, such as readInteger, toHex, sleep, getModules and attach")
        for name, extension in self._extensions.items():
            if not extension.is_core:
                parts.append(_listed(name, extension.description, self._owned_by(name)))
        return "\n\n".join([*parts, *self._absent.values()])

    def _others(self) -> str:
        leading = {function for job in JOBS.values() for function in job.functions}
        parts = ["The functions that help() leaves out. help(name) says how each one fails."]
        for name, extension in self._extensions.items():
            if extension.is_core:
                rest = [function for function in self._owned_by(name) if function not in leading]
                parts.append(_listed(name, extension.description, rest))
        return "\n\n".join(parts)

    def _owned_by(self, extension: str) -> list[str]:
        return [function for function, entry in self._functions.items() if entry.owner == extension]

    def _topic(self, name: str) -> str:
        extension = self._extensions.get(name)
        parts = []
        if extension:
            own = self._owned_by(name)
            parts += [f"{name}: {extension.description}", "" if extension.is_core else extension.instructions.strip()]
            parts.append("\n".join(self._summary(function) for function in own if not self._is_alias(function)))
        if (topic := ALL_TOPICS.get(name)) and (not extension or extension.is_core):
            parts += ["\n".join(map(self._summary, topic.functions)), topic.text, f"Recipe:\n{topic.recipe}"]
        return "\n\n".join(filter(None, parts))

    def _is_alias(self, name: str) -> bool:
        declaration = declaration_of(self._functions[name].call)
        return declaration is not None and name in declaration.names[1:]

    def _summary(self, name: str) -> str:
        signature, description = self._described(name)
        return f"{signature}: {description.partition('. ')[0].removesuffix('.')}".removesuffix(": ")

    def _function(self, name: str) -> str:
        entry = self._functions[name]
        signature, description = self._described(name)
        parts = [f"{signature}  [{entry.owner}]", description]
        if declaration := declaration_of(entry.call):
            parts += [remarks(declaration, name), f"Example:\n{textwrap.indent(declaration.example, '  ')}"]
            parts.append(EXAMPLE_SETTING if "player" in declaration.example else "")
        if not self._extensions[entry.owner].is_core:
            parts.append(f"help('{entry.owner}') gives the plugin's own instructions.")
        return "\n".join(filter(None, parts))

    def _described(self, name: str) -> tuple[str, str]:
        function = self._functions[name].call
        if declaration := declaration_of(function):
            return declaration.signature(name), declaration.description
        parameters = "..."
        with suppress(TypeError, ValueError):
            parameters = ", ".join(map(_plugin_parameter, inspect.signature(function).parameters.values()))
        written = inspect.isfunction(function) or inspect.ismethod(function)
        return f"{name}({parameters})", " ".join((function.__doc__ or "").split()) if written else ""


def _listed(name: str, summary: str, functions: Sequence[str]) -> str:
    return f"{name}: {summary}\n  {' '.join(functions)}".rstrip()


def _lines(title: str, entries: Sequence[Entry]) -> str:
    lines = [entry.heading for entry in entries]
    if len(lines) > _MATCHES_SHOWN:
        lines[_MATCHES_SHOWN:] = [f"... and {len(lines) - _MATCHES_SHOWN} more."]
    return "\n".join([f"{title}:", *lines]) if lines else ""


def remarks(declaration: Declaration, name: str) -> str:
    others = [alias for alias in declaration.names if alias != name]
    failure = f"On failure it {declaration.fails.value}." if declaration.fails.value else ""
    return " ".join(filter(None, [failure, f"Also called {', '.join(others)}." if others else ""]))


def _plugin_parameter(parameter: inspect.Parameter) -> str:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return "..."
    return parameter.name if parameter.default is parameter.empty else f"{parameter.name}?"
