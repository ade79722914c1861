"""Views of report.json. Only `page`, the HTML report, imports numpy and matplotlib."""
