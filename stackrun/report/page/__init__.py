"""The HTML report: an overview for non-specialists, followed by the technical part."""
