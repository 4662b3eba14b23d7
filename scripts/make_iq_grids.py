"""Print src/formats/traits/grid_data.h, from the grids in the `gguf` package."""

import numpy as np
from gguf import quants

GRIDS = {
    "kIq1Grid": quants.IQ1_S,
    "kIq2XxsGrid": quants.IQ2_XXS,
    "kIq2XsGrid": quants.IQ2_XS,
    "kIq2SGrid": quants.IQ2_S,
    "kIq3XxsGrid": quants.IQ3_XXS,
    "kIq3SGrid": quants.IQ3_S,
}
ENTRIES_PER_LINE = 8

HEAD = """\
// Printed by scripts/make_iq_grids.py from ggml's gguf package: see NOTICE.
#pragma once

#include <cstdint>

namespace godwit::format {

// clang-format off"""

TAIL = """\
// clang-format on

}  // namespace godwit::format"""


def main() -> None:
    print(HEAD)
    for name, quant in GRIDS.items():
        quant.init_grid()  # type: ignore[no-untyped-call]
        assert quant.grid is not None
        levels = np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape))
        weight = np.arange(levels.shape[1])
        entries = (levels << (weight % 4 * 8 + weight // 4 * 4)).sum(axis=1)
        print(f"inline constexpr uint32_t {name}[{len(entries)}] = {{")
        for line in entries.reshape(-1, ENTRIES_PER_LINE):
            print("    " + " ".join(f"{entry:#010x}," for entry in line))
        print("};")
    print(TAIL)


if __name__ == "__main__":
    main()
