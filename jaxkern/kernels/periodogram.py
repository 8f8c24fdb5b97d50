"""The period that a series suggests, however its times are spaced."""

import numpy as np

# Fewer cycles than this cannot be told from a trend.
_LEAST_CYCLES = 3
_BINS_PER_TIME, _MOST_BINS, _PADDING = 8, 2**17, 8
# A peak within this factor of a guess is the one that was meant.
_NEAR = 1.2


def likely_period(X: np.ndarray, y: np.ndarray, guess: float) -> float:
    """The clear peak of any column's periodogram that is near `guess`, or else the highest.

    With no clear peak, the guess stands.
    """
    Y = y.reshape(len(y), -1)[:, :8].astype(float)
    periods, powers = np.hstack([_peaks(times.astype(float), Y) for times in X.T])
    if not len(periods):
        return guess
    is_near = (periods < _NEAR * guess) & (guess < _NEAR * periods)
    if is_near.any():
        return float(periods[(powers * is_near).argmax()])
    # The highest peak may be a harmonic, whose own period cannot hold the fundamental.
    turns = periods / periods[powers.argmax()]
    is_multiple = (abs(turns - turns.round()) < 0.02 * turns) & (turns < 3.5)
    return float(periods[is_multiple].max())


def _peaks(times: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """The periods and the powers of the peaks that noise of any colour would not raise."""
    distinct, span = np.unique(times), np.ptp(times)
    if len(distinct) < 4 * _LEAST_CYCLES:
        return np.empty((2, 0))
    most_cycles = int(min(span / np.median(np.diff(distinct)) / 2, _MOST_BINS / _BINS_PER_TIME))
    power = _power((times - distinct[0]) / span, Y, 2 * _BINS_PER_TIME * most_cycles)
    power = power[: _PADDING * (most_cycles + 1)]
    # A peak is the highest point within two cycles of itself.
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(power, 2 * _PADDING), 4 * _PADDING + 1
    )
    peaks = np.flatnonzero(power == windows.max(1))
    peaks = peaks[(peaks >= _PADDING * _LEAST_CYCLES) & (peaks < _PADDING * most_cycles)]
    peaks = peaks[np.argsort(-power[peaks])[:50]]
    # Noise has exponential powers, of which the highest is about log₂(count) times the median.
    floors = [np.median(power[at // 2 : 2 * at + 10 * _PADDING]) for at in peaks]
    peaks = peaks[power[peaks] > (np.log2(most_cycles) + 10) * np.array(floors)]
    return np.array([_PADDING * span / peaks, power[peaks]])


def _power(position: np.ndarray, Y: np.ndarray, bins: int) -> np.ndarray:
    """For positions from 0 to 1, the power at each `1 / _PADDING` of a cycle, less any trend."""
    trends = np.polynomial.legendre.legvander(2 * position - 1, 3)
    series = np.zeros((bins + 1, Y.shape[1]))
    rest = Y - trends @ np.linalg.lstsq(trends, Y)[0]
    np.add.at(series, np.rint(position * bins).astype(int), rest)
    return (abs(np.fft.rfft(series, _PADDING * bins, 0)) ** 2).sum(1)  # type: ignore[no-any-return]
