"""A stored kernel as a folder that needs no maxagent."""

from maxagent.export.job import ExportResult, export

__all__ = ["ExportResult", "export"]
