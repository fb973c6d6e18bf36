"""Drafting ahead against one pass for each draft: prompt lookup, on a pipeline of two pinned workers."""

import random
from unittest import mock

from benchmarks.deployment import pinned
from benchmarks.deployment.setting import compiled, parser, spread
from benchmarks.planning.tables import show

from qplan.runtime import Bundle
from qplan.runtime.generation.speculation import ahead

# They are model-written. Text that copies nothing is never drafted, so it is not timed.
_NOTICE = (
    "The library opens at nine on weekdays and at ten on Saturdays. Books may be kept for three weeks, and"
    " renewed twice unless another reader has asked for them. The reading room of the library is silent, and"
    " food is not allowed in it. Lost cards are replaced at the front desk for a small fee."
)
_CODE = (
    "def mean_and_spread(values):\n    total = sum(values)\n    mean = total / len(values)\n"
    "    squares = [(each - mean) ** 2 for each in values]\n    variance = sum(squares) / len(values)\n"
    "    return mean, variance ** 0.5\n"
)
_PROMPTS = {
    "repeat": f"Repeat this notice word for word.\n\n{_NOTICE}",
    "rename": f"Rename the argument `values` to `samples`. Reply with the code alone.\n\n{_CODE}",
}


def token_s(model: Bundle, prompt: str, drafts_ahead: bool) -> tuple[float, list[int]]:
    with mock.patch.object(ahead, "should_pay", ahead.should_pay if drafts_ahead else lambda *_: False):
        answer = model.generate([{"role": "user", "content": prompt}], max_new_tokens=80, speculation=True)
    assert answer.per_token_s
    return answer.per_token_s, answer.ids


def main() -> None:
    arguments = parser(__doc__, rounds=3)
    arguments.add_argument("--delay", type=float, default=5, help="of the link, one way, in ms")
    given, rows = arguments.parse_args(), []
    given.threads = 1
    with pinned.on_workers(compiled(given, "pipeline", pinned.HOSTS), given.delay) as each, each.turn():
        for name, prompt in _PROMPTS.items():
            rounds = [
                {way: token_s(each.model, prompt, way) for way in random.Random(n).sample([False, True], 2)}
                for n in range(given.rounds)
            ]
            rates = [1 / found[False][0] for found in rounds]
            ratios = [found[False][0] / found[True][0] for found in rounds]
            same = all(found[False][1] == found[True][1] for found in rounds)
            rows.append([name, len(rounds[0][True][1]), spread(rates, 1), spread(ratios), same])
    header = "prompt", "new tokens", "tokens/s, one pass a draft", "ahead ÷ that", "the same tokens"
    show(f"Links of {given.delay:g} ms", header, rows)


if __name__ == "__main__":
    main()
