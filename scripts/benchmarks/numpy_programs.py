"""NumPy programs as people write them, in the kinds that NPBench has. `numpy_code.py` times them."""

import numpy as np


def jacobi_2d(steps, a, b):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


def heat_3d(steps, u):
    for _ in range(steps):
        centre = u[1:-1, 1:-1, 1:-1]
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        u[1:-1, 1:-1, 1:-1] += 0.125 * (around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * centre)


def waves_2d(source, ex, ey, hz):
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def limited_diffusion(field, coefficient):
    laplacian = 4 * field[1:-1, 1:-1] - (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2])
    down = laplacian[1:, 1:-1] - laplacian[:-1, 1:-1]
    down = np.where(down * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, down)
    across = laplacian[1:-1, 1:] - laplacian[1:-1, :-1]
    across = np.where(across * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0, across)
    return field[2:-2, 2:-2] - coefficient * (down[1:] - down[:-1] + across[:, 1:] - across[:, :-1])


def pairwise_distances(a, b):
    differences = np.expand_dims(a, 1) - np.expand_dims(b, 0)
    return np.sqrt(np.sum(differences**2, axis=2))


def great_circles(latitudes, longitudes, latitude, longitude):
    there, here = np.radians(latitudes), np.radians(latitude)
    half = (
        np.sin((there - here) / 2) ** 2
        + np.cos(here) * np.cos(there) * np.sin(np.radians(longitudes - longitude) / 2) ** 2
    )
    return 6371 * 2 * np.arctan2(np.sqrt(half), np.sqrt(1 - half))


def softmax(x):
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


def n_body(steps, positions, velocities, masses, dt):
    for _ in range(steps):
        x, y, z = positions[:, 0:1], positions[:, 1:2], positions[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        inverse_cubes = (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
        pulls = np.hstack(((dx * inverse_cubes) @ masses, (dy * inverse_cubes) @ masses, (dz * inverse_cubes) @ masses))
        velocities += pulls * dt
        positions += velocities * dt


def sobel(photo):
    grey = 0.299 * photo[:, :, 0] + 0.587 * photo[:, :, 1] + 0.114 * photo[:, :, 2]
    down = grey[:-2] + 2 * grey[1:-1] + grey[2:]
    across = grey[:, :-2] + 2 * grey[:, 1:-1] + grey[:, 2:]
    edges = np.zeros_like(grey)
    edges[1:-1, 1:-1] = np.sqrt((down[:, 2:] - down[:, :-2]) ** 2 + (across[2:] - across[:-2]) ** 2)
    return edges


def sharpen(image, weights):
    height, width = image.shape[0] - 4, image.shape[1] - 4
    blurred = np.zeros((height, width), np.float32)
    for y in range(5):
        for x in range(5):
            blurred += weights[y, x] * image[y : y + height, x : x + width]
    return np.clip(2 * image[2:-2, 2:-2] - blurred, 0, 1)


def black_scholes(prices, strikes, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(prices / strikes) + (rate + 0.5 * volatility**2) * years) / spread
    normals = []
    for d in (d1, d1 - spread):  # Abramowitz and Stegun's formula 26.2.17
        k = 1 / (1 + 0.2316419 * np.abs(d))
        series = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
        tail = np.exp(-0.5 * d * d) / np.sqrt(2 * np.pi) * series
        normals.append(np.where(d > 0, 1 - tail, tail))
    discounted = strikes * np.exp(-rate * years)
    calls = prices * normals[0] - discounted * normals[1]
    return calls, calls - prices + discounted


def escape_times(steps, real, imaginary):
    x, y, counts = np.zeros_like(real), np.zeros_like(real), np.zeros(real.shape, np.int32)
    for _ in range(steps):
        is_inside = x * x + y * y < 4
        x, y = np.where(is_inside, x * x - y * y + real, x), np.where(is_inside, 2 * x * y + imaginary, y)
        counts += is_inside
    return counts


def _noise(*shape, dtype=np.float64):
    return np.random.default_rng(sum(shape)).random(shape).astype(dtype)


ARGUMENTS = {
    jacobi_2d: lambda: (10, _noise(1000, 1000), _noise(1000, 1000) / 2),
    heat_3d: lambda: (10, _noise(120, 120, 120)),
    waves_2d: lambda: (_noise(10), _noise(800, 1000), _noise(800, 1000) / 2, _noise(800, 1000) / 3),
    limited_diffusion: lambda: (_noise(260, 260, 64), _noise(256, 256, 64)),
    pairwise_distances: lambda: (_noise(1000, 16), _noise(800, 16)),
    great_circles: lambda: (_noise(2_000_000) * 90, _noise(2_000_000)[::-1] * 180, 48.85, 2.35),
    softmax: lambda: (_noise(16, 16, 128, 128, dtype=np.float32),),
    n_body: lambda: (4, _noise(1000, 3), _noise(1000, 3) / 9, _noise(1000, 1) / 1000, 0.01),
    sobel: lambda: (_noise(1080, 1920, 3, dtype=np.float32),),
    sharpen: lambda: (_noise(1080, 1920, dtype=np.float32), _noise(5, 5, dtype=np.float32) / 12),
    black_scholes: lambda: (
        _noise(2_000_000) * 25 + 5,
        _noise(2_000_000)[::-1] * 99 + 1,
        _noise(2_000_001)[1:] + 0.25,
        0.02,
        0.3,
    ),
    escape_times: lambda: (20, *np.meshgrid(np.linspace(-2, 1, 1000), np.linspace(-1, 1, 800))),
}
