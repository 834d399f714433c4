"""A new architecture from the potentials' public pieces: one equivariant convolution, whose
squares give the energy. With random weights it predicts nothing, but it has forces, a stress,
splines, batches and a Hessian, and `fit` can train it."""

import numpy as np
from ase.build import bulk

import dpkernels as dk
from dpkernels import o3
from dpkernels.atomistic import Potential, PotentialCalculator, bessel, polynomial_cutoff

CHANNELS, DEGREE, BASIS, HIDDEN = 16, 2, 8, 32


class PowerSpectrum(Potential):
    def __init__(self, elements, cutoff=4.5, seed=0, **options):
        harmonics = o3.Irreps.spherical_harmonics(DEGREE)
        self.product = o3.ChannelwiseTensorProduct(
            f"{CHANNELS}x0e", harmonics, shared_weights=False, layout="ir_mul"
        )
        self.mixing = o3.Linear(self.product.irreps_out, self.product.irreps_out, layout="ir_mul")
        self.squares = o3.SymmetricContraction(
            self.product.irreps_out, f"{CHANNELS}x0e", 2, len(elements), layout="ir_mul"
        )
        shapes = {
            "embedding": (len(elements), CHANNELS),
            "radial0": (BASIS, HIDDEN),
            "radial1": (HIDDEN, self.product.weight_numel),
            "mixing": (self.mixing.weight_numel,),
            "squares": self.squares.weight_shape,
        }
        rng = np.random.default_rng(seed)
        params = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
        params["shift"] = np.zeros(len(elements))
        super().__init__(params, elements, cutoff, **options)

    def radial(self, r):
        frequencies = (
            dk.arange(1, BASIS + 1, dtype=r.dtype, device=self.device) * np.pi / self.cutoff
        )
        return bessel(r, frequencies) * polynomial_cutoff(r, self.cutoff, 6)

    def site_energies(self, params, edges):
        x = dk.take(params["embedding"], edges.species, 0)
        y = o3.spherical_harmonics(range(DEGREE + 1), edges.vectors, True, "component")
        network = [params["radial0"], params["radial1"]]
        density = edges.convolve(self.product, x, y, edges.radial_basis(self.radial), network)
        density = dk.reshape(self.mixing(density, params["mixing"]), (len(x), -1, CHANNELS))
        invariants = self.squares(density, params["squares"], edges.species)
        return dk.mean(invariants, 1) + dk.take(params["shift"], edges.species)


def main():
    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True)
    atoms.rattle(0.1, seed=0)
    turned, rotation = atoms.copy(), o3.random_rotation(np.random.default_rng(0))
    turned.set_cell(atoms.cell.array @ rotation.T, scale_atoms=True)
    before, after = PotentialCalculator(PowerSpectrum([11, 17])).evaluate([atoms, turned])
    error = np.abs(after["forces"] - before["forces"] @ rotation.T).max()
    print(f"energy {before['energy']:.6f} eV, and {after['energy']:.6f} after a rotation")
    print(f"forces of up to {np.abs(before['forces']).max():.3g} turn with it, within {error:.1e}")


if __name__ == "__main__":
    main()
