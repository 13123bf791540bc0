import numpy as np

from otter.data.synthetic.barotropic import DEGREE, LAPLACIAN, Atmosphere


def test_solid_rotation_advects_wave_eastward():
    atmosphere = Atmosphere(0)
    lat, lon = atmosphere.basis.latitude, atmosphere.basis.longitude
    psi, wave = np.stack([-np.sin(lat), np.cos(lat) ** 3 * np.sin(3 * lon)]) @ atmosphere.analysis
    tendency = atmosphere.compute_advection(psi, wave[None])[0] @ atmosphere.basis.value
    np.testing.assert_allclose(tendency, -3 * np.cos(lat) ** 3 * np.cos(3 * lon), atol=1e-4)


def test_advection_conserves_energy_and_enstrophy():
    psi = np.random.default_rng(0).standard_normal(len(DEGREE)) / (1 - LAPLACIAN)
    vorticity = LAPLACIAN * psi
    tendency = Atmosphere(0).compute_advection(psi, vorticity[None])[0]
    for field in (psi, vorticity):
        assert abs(field @ tendency) < 1e-5 * np.linalg.norm(field) * np.linalg.norm(tendency)
