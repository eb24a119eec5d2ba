"""The process that tries grammars. Each line in is a JSON request, and each line out its error and CPU time.

It is run by path and imports nothing of vlm, so that it starts in a few hundredths of a second.
"""

import json
import resource
import signal
import sys
import threading
import time
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_STACK_BYTES = 4 << 20  # half of what the engine's threads have
_MEMORY_BYTES = 2 << 30


def _error(grammar: str, text_only: bool, limits: LLParserLimits, tokenizer: LLTokenizer) -> str:
    if not text_only:
        return LLMatcher.validate_grammar(grammar, limits=limits)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some grammars prove empty or too costly only now
    return matcher.get_error()


def _serve() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        start = time.process_time()
        grammar, text_only, limits, cpu_seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process, even inside native code
        error = _error(grammar, text_only, LLParserLimits(**limits, verbose_errors=False), tokenizer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([error[:100_000], time.process_time() - start]), flush=True)


if __name__ == "__main__":
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with suppress(ValueError, OSError):  # already lower, or not offered by this system
            resource.setrlimit(limit, (value, value))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
