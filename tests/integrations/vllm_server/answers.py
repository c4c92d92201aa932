"""What each server is asked, and how far apart two servers' answers are."""

import dataclasses
import math
import statistics
from concurrent.futures import ThreadPoolExecutor

from tests.integrations.vllm_server.models import VOCABULARY

LENGTHS = (1, 3, 9, 17, 40, 150, 2, 5, 12, 25, 33, 64, 4, 7, 20, 90)
PROMPTS = [[(37 * i * (j + 1) + 11 * j) % VOCABULARY for i in range(length)] for j, length in enumerate(LENGTHS)]
NEW_TOKENS = 12
ALONE = 6
# Rounding of the yardstick's size passes with room to spare. A lost expert must fail, and each run shows that it does.
ALLOWANCE = 2.0


def ask_one_by_one(server):
    """Every server then forms the same batches, and one replica is idle."""
    return [server.complete([prompt], NEW_TOKENS, index % 2)[0] for index, prompt in enumerate(PROMPTS[:ALONE])]


def ask_at_once(server):
    """Half of the prompts on each replica. Which of them share a batch depends on timing."""
    halves = PROMPTS[: len(PROMPTS) // 2], PROMPTS[len(PROMPTS) // 2 :]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda replica: server.complete(halves[replica], NEW_TOKENS, replica), range(2))
    return first + second


@dataclasses.dataclass
class Distance:
    errors: list[float]
    """For each token up to and with the one where two answers part: the root mean square difference, in nats."""
    partings: list[str]

    @classmethod
    def between(cls, reference, candidate):
        errors, partings = [], []
        for number, (first, second) in enumerate(zip(reference, candidate, strict=True)):
            steps = zip(first["tokens"], second["tokens"], first["top"], second["top"], strict=True)
            for position, (a, b, top_a, top_b) in enumerate(steps):
                errors.append(_error(top_a, top_b))
                if a != b:
                    leads = top_a[a] - top_a.get(b, -math.inf), top_b[b] - top_b.get(a, -math.inf)
                    partings.append(f"answer {number} at token {position} (leads {leads[0]:.3f} and {leads[1]:.3f})")
                    break
        return cls(errors, partings)

    def is_within(self, yardstick):
        """The mean finds a small error in every row, and the largest finds one wrong row."""
        return all(size(self.errors) <= ALLOWANCE * size(yardstick.errors) for size in (statistics.fmean, max))

    def __str__(self):
        sizes = f"mean {statistics.fmean(self.errors):.4f}, largest {max(self.errors):.4f} nats"
        text = (
            f"{sizes}; {self.errors.count(0)} of {len(self.errors)} tokens identical; {len(self.partings)} answers part"
        )
        return text + (f": {', '.join(self.partings)}" if 0 < len(self.partings) <= 6 else "")


def _error(first, second):
    """Over the tokens that either lists. One that a list lacks is at most as likely as that list's last."""
    differences = [
        first.get(token, min(first.values())) - second.get(token, min(second.values())) for token in first | second
    ]
    error = math.sqrt(statistics.fmean(difference**2 for difference in differences))
    return math.inf if math.isnan(error) else error
