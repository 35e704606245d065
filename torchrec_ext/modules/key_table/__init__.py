"""TWIN's cache of projected keys, and the search over it on one rank or many."""

from torchrec_ext.modules.key_table.search_request import Keys, SearchRequest
from torchrec_ext.modules.key_table.table import KeyTable

__all__ = ["KeyTable", "Keys", "SearchRequest"]
