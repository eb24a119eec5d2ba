"""Lists of requests, answered in this process."""


class LLM:
    pass
