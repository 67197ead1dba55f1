"""`python -m pymc_exact.cli`."""

from pymc_exact.cli import main

if __name__ == "__main__":
    main()
