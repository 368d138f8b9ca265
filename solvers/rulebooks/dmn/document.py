"""Parses the XML of a DMN file into elements that know their line numbers."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from xml.sax import ContentHandler, SAXParseException
from xml.sax.handler import feature_namespaces
from xml.sax.xmlreader import AttributesNSImpl

lazy from defusedxml.common import DefusedXmlException
lazy from defusedxml.expatreader import DefusedExpatParser

from neuron_core.error_text import escape_unprintable
from neuron_core.errors import UsageError

_MODEL_NAMESPACE = re.compile(r"https?://www\.omg\.org/spec/DMN/\d{8}/(MODEL/?|dmn(11)?\.xsd)")


def is_dmn_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has the extension of a DMN file."""
    return os.fspath(path).lower().endswith((".dmn", ".dmn.xml", ".dmn11.xml"))


@dataclass(eq=False)
class Element:
    """An XML element. `tag` is empty unless it is in DMN's namespace, so that extensions are ignored."""

    file_name: str
    line: int
    tag: str
    attributes: dict[str, str]
    children: list[Element] = field(default_factory=list)
    text_parts: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The `name` attribute, with each run of whitespace as one space."""
        return " ".join(self.attributes.get("name", "").split())

    def find_all(self, *tags: str) -> list[Element]:
        """Return the children that have one of `tags`."""
        return [child for child in self.children if child.tag in tags]

    def find(self, *tags: str) -> Element | None:
        """Return the first child that has one of `tags`, or None."""
        return next(iter(self.find_all(*tags)), None)

    def get_text(self, tag: str = "text") -> str:
        """Return the stripped text of the first child with `tag`, or "" if there is none."""
        return "".join(child.text_parts).strip() if (child := self.find(tag)) else ""

    def build_error(self, problem: str) -> UsageError:
        """Return the error for `problem`, with this element's file and line."""
        ending = "" if problem.endswith((".", "?")) else "."
        return UsageError(escape_unprintable(f"{self.file_name}:{self.line}: {problem}{ending}"))

    @contextmanager
    def locate_errors(self, subject: str) -> Iterator[None]:
        """Convert a `ValueError` to a `UsageError` that names `subject` and this element's line."""
        try:
            yield
        except ValueError as error:
            raise self.build_error(f"{subject}: {error}") from None


def parse_document(file_name: str, text: str) -> Element:
    """Return the `definitions` element of the DMN document `text`.

    Raises:
        UsageError: If `text` is not well-formed XML, has a document type declaration, or is not DMN.
    """
    parser = DefusedExpatParser(forbid_dtd=True)
    stack = [Element(file_name, 1, "", {})]

    class TreeBuilder(ContentHandler):
        def startElementNS(self, name: tuple[str | None, str], _: object, attrs: AttributesNSImpl) -> None:
            tag = name[1] if _MODEL_NAMESPACE.fullmatch(name[0] or "") else ""
            attributes = {key: value for (namespace, key), value in attrs.items() if not namespace}
            stack[-1].children.append(element := Element(file_name, parser.getLineNumber(), tag, attributes))
            stack.append(element)

        def endElementNS(self, *_: object) -> None:
            stack.pop()

        def characters(self, content: str) -> None:
            stack[-1].text_parts.append(content)

    parser.setFeature(feature_namespaces, True)
    parser.setContentHandler(TreeBuilder())
    try:
        parser.feed(text)
        parser.close()
    except SAXParseException as error:
        raise UsageError(f"{file_name}:{error.getLineNumber()}: invalid XML: {error.getMessage()}.") from None
    except DefusedXmlException:
        raise stack[0].build_error("a DOCTYPE declaration is not allowed. Remove it") from None
    if root := stack[0].find("definitions"):
        return root
    raise stack[0].build_error("the root element is not <definitions> in a namespace of DMN 1.1 or later")
