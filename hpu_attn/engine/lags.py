"""How far each request lies behind the position that the host has planned for it.

The host plans a step before it has heard how many of the last step's drafts were accepted, and so
plans as if all were. The device knows, and takes the difference off every position that it reads.
"""

import torch
from torch import Tensor

from hpu_attn.engine.token_table import TokenTable


class Lags:
    """One for each row of the token table, and none above `most`. That of padding is always 0."""

    def __init__(self, table: TokenTable, most: int) -> None:
        self.most = most
        self.padding_row = table.rows
        self._width = table.width
        self.by_row = torch.zeros(table.rows + 1, dtype=torch.int64, device=table.flat.device)

    def of_rows(self, rows: Tensor) -> Tensor:
        return self.by_row.index_select(0, rows)

    def of_tokens(self, table_offsets: Tensor) -> Tensor:
        return self.of_rows(torch.floor_divide(table_offsets, self._width))
