"""Entry point of `python -m lzapp`."""

from lzapp.cli import main

if __name__ == "__main__":
    main()
