"""HTML and SVG as a tree, so that text is escaped by the serialiser and never by hand."""

from xml.etree.ElementTree import Element

from pycudnn.cli._terminal import shown


def element(tag: str, /, *children: Element | str, **attributes: str | float) -> Element:
    """In an attribute's name, an underscore at the end is dropped and any other is a hyphen."""
    node = Element(tag)
    for name, value in attributes.items():
        node.set(name.rstrip("_").replace("_", "-"), shown(value) if isinstance(value, str) else f"{value:.1f}")
    for child in children:
        if isinstance(child, Element):
            node.append(child)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + shown(child)
        else:
            node.text = (node.text or "") + shown(child)
    return node
