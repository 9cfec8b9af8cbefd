"""`python -m dien_batch` is the `dien-batch` command. `torchrun -m` needs this form."""

from dien_batch.cli import main

if __name__ == "__main__":
    main(prog_name="dien-batch")
