"""Jobs over a folder of images or a table, whose output is a flat table."""

from vlm.batch.tables.source import table_source

__all__ = ["table_source"]
