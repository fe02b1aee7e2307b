"""`uncann supported`"""

import warnings

from uncann.cli.output import JsonFlag, print_json


def supported(json: JsonFlag = False) -> None:
    """List the vendor's operators and names that `uncann run` provides."""
    from uncann import ascend

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nothing is run, so nothing is shadowed
        ascend.install()
    from uncann.ascend import support

    found = support.inventory()
    if json:
        print_json(found)
    else:
        print(support.as_markdown(found))
