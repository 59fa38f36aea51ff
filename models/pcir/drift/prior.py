"""How sound slides differ, for a reference or a window that has no slide ids to show it."""

import numpy as np

# The main ways in which the stain and focus statistics vary between the 120 training patients of
# the IDC data (Cruz-Roa et al. 2014), a standard deviation each, in thousandths. The small ones
# matter too: patches of one slide hardly vary in those directions, so a slide stands out there.
_MODES = np.array(
    [
        [244, 146, 115, 302, 253, -1, -12, 6, -103, -121, -60],
        [-41, 36, 74, -31, 120, 2, -9, -17, 226, 20, -14],
        [14, 79, 58, -16, -24, -2, 6, -11, -29, 114, -3],
        [-34, -29, -43, 36, 47, 7, -4, -6, -14, 57, -7],
        [34, -3, -20, -17, 8, -1, -5, 9, 6, 10, 7],
        [-13, 24, -14, -14, 13, -2, 5, 5, -9, -9, -2],
        [-1, -1, 3, 2, 2, 5, 9, 8, 0, 1, 10],
        [2, -1, -2, 0, -1, 1, 10, -1, 2, 0, -8],
        [0, 3, -3, 3, -3, 4, -2, 3, 2, 0, -1],
        [0, -1, 2, -1, 1, 0, -1, 4, -1, 0, -2],
    ]
)

BETWEEN_SLIDES = _MODES.T @ _MODES / 1000**2  # Their covariance.
