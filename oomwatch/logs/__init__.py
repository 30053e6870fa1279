"""The log parser: from a log's bytes to its runs, their failures and their stats lines."""
