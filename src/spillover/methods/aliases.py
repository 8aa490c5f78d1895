"""What other libraries and the papers call the built-in methods."""

_OTHER_NAMES = {
    "ifgsm": "bim",
    "mi": "mifgsm mim",
    "ni": "nifgsm nim",
    "vmi": "vmifgsm vmim",
    "emi": "emifgsm",
    "pi": "pifgsm",
    "di": "difgsm di2fgsm mdi2fgsm dim",
    "ti": "tifgsm tim",
    "si": "sim",
    "si+ni": "sinifgsm sini",
    "ti+di": "tidim",
    "ssa": "ssm s2i s2ifgsm",
    "pna": "pnapatchout",
    "ghost": "ghostnet",
    "tmdi": "dtmi",
    "margin-calibrated": "logitmargin",
}
# Where a name stands for several methods, its options go to the first.
ALIASES = {name: tuple(spec.split("+")) for spec, names in _OTHER_NAMES.items() for name in names.split()}


def bare(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
