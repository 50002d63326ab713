# mypy: disable-error-code="attr-defined, no-any-return"
"""What torch.jit.script compiles in place of forward: torch's own operations, with no lengths.

It refuses the forward that a subclass inherits from torch's layers. It has no `*args`, so each
call is spelled out.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Pair = tuple[Tensor, Tensor]


class _Scripted:
    __overloads__ = {"forward": ["_on_tensor", "_on_packed"]}  # noqa: RUF012

    def _weights(self) -> list[Tensor]:
        return self._flat_weights

    def _zeros(self, like: Tensor, batch: int, units: int) -> Tensor:
        return like.new_zeros([self.num_layers * (2 if self.bidirectional else 1), batch, units])

    def _time_major(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1) if x.dim() == 2 else x.transpose(0, 1) if self.batch_first else x

    def _laid_out_as(self, x: Tensor, output: Tensor) -> Tensor:
        return output.squeeze(1) if x.dim() == 2 else self._time_major(output)


class ScriptedLSTM(_Scripted):
    def _initial(self, like: Tensor, batch: int, hx: Pair | None) -> Pair:
        if hx is not None:
            return hx
        units = self.proj_size if self.proj_size > 0 else self.hidden_size
        return self._zeros(like, batch, units), self._zeros(like, batch, self.hidden_size)

    @torch.jit.export
    def _on_tensor(self, input: Tensor, hx: Pair | None = None) -> tuple[Tensor, Pair]:
        x = self._time_major(input)
        if hx is not None and input.dim() == 2:
            hx = hx[0].unsqueeze(1), hx[1].unsqueeze(1)
        hx = self._initial(x, x.size(1), hx)
        self.check_forward_args(x.transpose(0, 1) if self.batch_first else x, hx, None)
        output, h, c = torch.lstm(
            x, hx, self._weights(), self.bias, self.num_layers, self.dropout, self.training,
            self.bidirectional, False,
        )  # fmt: skip
        last = (h.squeeze(1), c.squeeze(1)) if input.dim() == 2 else (h, c)
        return self._laid_out_as(input, output), last

    @torch.jit.export
    def _on_packed(
        self, input: PackedSequence, hx: Pair | None = None
    ) -> tuple[PackedSequence, Pair]:
        x, sizes, order, back = input
        hx = self.permute_hidden(self._initial(x, int(sizes[0]), hx), order)
        output, h, c = torch.lstm(
            x, sizes, hx, self._weights(), self.bias, self.num_layers, self.dropout, self.training,
            self.bidirectional,
        )  # fmt: skip
        return PackedSequence(output, sizes, order, back), self.permute_hidden((h, c), back)


class ScriptedGRU(_Scripted):
    @torch.jit.export
    def _on_tensor(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x = self._time_major(input)
        if hx is None:
            hx = self._zeros(x, x.size(1), self.hidden_size)
        elif input.dim() == 2:
            hx = hx.unsqueeze(1)
        self.check_forward_args(x.transpose(0, 1) if self.batch_first else x, hx, None)
        output, h = torch.gru(
            x, hx, self._weights(), self.bias, self.num_layers, self.dropout, self.training,
            self.bidirectional, False,
        )  # fmt: skip
        return self._laid_out_as(input, output), h.squeeze(1) if input.dim() == 2 else h

    @torch.jit.export
    def _on_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        x, sizes, order, back = input
        if hx is None:
            hx = self._zeros(x, int(sizes[0]), self.hidden_size)
        output, h = torch.gru(
            x, sizes, self.permute_hidden(hx, order), self._weights(), self.bias, self.num_layers,
            self.dropout, self.training, self.bidirectional,
        )  # fmt: skip
        return PackedSequence(output, sizes, order, back), self.permute_hidden(h, back)
