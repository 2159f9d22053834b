"""Brings an XMP packet up to date with a re-encoded, upright photo."""

from xml.dom import minidom

_TIFF = "http://ns.adobe.com/tiff/1.0/"
_GOOGLE = "http://ns.google.com/photos/1.0/"

#: By namespace, the name prefixes of the properties that describe the old pixels or appended data.
_OUTDATED_PROPERTIES = {
    _TIFF: ("ImageWidth", "ImageLength"),
    "http://ns.adobe.com/exif/1.0/": ("PixelXDimension", "PixelYDimension"),
    "http://ns.adobe.com/xap/1.0/": ("Thumbnails",),
    "http://ns.adobe.com/xmp/note/": ("HasExtendedXMP",),
    "http://ns.adobe.com/hdr-gain-map/1.0/": ("",),
    f"{_GOOGLE}camera/": ("MicroVideo", "MotionPhoto"),
    f"{_GOOGLE}container/": ("",),
    f"{_GOOGLE}image/": ("",),
    f"{_GOOGLE}depthmap/": ("",),
}


def update_xmp(packet: bytes) -> tuple[bytes, set[str]]:
    """Return the packet with orientation 1 and no outdated property, and the names removed.

    Raises:
        xml.parsers.expat.ExpatError: if `packet` is not well-formed.
    """
    document = minidom.parseString(packet.strip(b"\0 \t\r\n"))
    removed_names = set()
    for element in document.getElementsByTagName("*"):
        # A property is either an attribute or an element.
        for node in (*element.attributes.values(), element):
            name = node.localName or ""
            if (node.namespaceURI, name) == (_TIFF, "Orientation") and node.firstChild:
                node.firstChild.nodeValue = "1"
                if isinstance(node, minidom.Attr):
                    node.value = "1"
            elif name.startswith(_OUTDATED_PROPERTIES.get(node.namespaceURI or "", ())):
                removed_names.add(name)
                if isinstance(node, minidom.Attr):
                    element.removeAttributeNode(node)
                elif element.parentNode:
                    element.parentNode.removeChild(element)
    return "".join(node.toxml() for node in document.childNodes).encode(), removed_names
