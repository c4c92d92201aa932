"""The runner that takes a long step in parts, so that one part travels while the experts work on another."""

import itertools

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.layer.runners import AnyExperts, Results, Runner, SharedExpert, SplitRunner, run_shared
from ep_comm.protocol.step import check_inputs, check_max_tokens


class PartsRunner:
    """Each part is a step of its own, and each lane has one in flight. It leaves steps of one part to `whole`."""

    def __init__(self, whole: Runner, split: SplitRunner, part_tokens: int) -> None:
        self.whole, self.split, self._link, self._part_tokens = whole, split, split.link, part_tokens

    def __call__(
        self,
        experts: AnyExperts,
        shared_expert: SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
    ) -> Results:
        link, split, size = self._link, self.split, self._part_tokens
        try:
            most = check_max_tokens(link.config, max_tokens, check_inputs(link.config, link.device, x, ids, weights))
        except ArgumentError as error:
            link.decline(error)
        if most <= size:
            return self.whole(experts, shared_expert, x, ids, weights, max_tokens)
        # Nothing hides the first part's dispatch or the last one's return, so those are half as long.
        cuts, ahead = (0, *range(size - size // 2, most, size), most), link.config.max_in_flight - 1
        parts = list(itertools.starmap(slice, itertools.pairwise(cuts)))
        out, side = link.transport.new_partial(len(x)), link.side_streams.of_current()
        # The side stream reads the results, so their memory must not be handed out again before it has been joined.
        shared, batches, results = None, list[Batch](), []

        def dispatch(part: slice) -> object:
            with side.fork():
                request = split.request(x[part], ids[part], weights[part], split.options, part.stop - part.start)
                batches.append(link.prepare(request._replace(whole_tokens=most)))
            return side.mark()

        try:
            marks = list(map(dispatch, parts[:ahead]))
            for index, part in enumerate(parts):
                marks += map(dispatch, parts[index + ahead : index + ahead + 1])
                if index == 0 and shared_expert is not None:
                    shared = run_shared(shared_expert, x, True, link.config.output_size)
                side.wait_for(marks[index])
                result = experts(batches[0])
                # A caller's own buffer may be overwritten by the next part, while this one's is still travelling.
                results.append(
                    result.clone() if torch.is_tensor(result) and result is not batches[0].expert_output else result
                )
                with side.fork():
                    link.finalize(results[-1], batches[0], out[part])
                del batches[0]
        except BaseException as error:
            side.join()
            for batch in batches:
                link.give_up(batch, "experts", error)
            raise
        side.join()
        return out, shared
