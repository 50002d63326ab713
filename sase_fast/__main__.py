import gc


def main() -> None:
    gc.freeze()  # or each full collection, and the exit, would spend 0.1 s on torch's objects
    from . import _cli

    _cli.main()


if __name__ == "__main__":
    main()
