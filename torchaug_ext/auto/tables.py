"""The published AutoAugment policies (Cubuk et al., 2019), and timm's three-operation one.

An entry is "operation probability level", and a semicolon ends a sub-policy.
"""

_NAMES = {
    "Ac": "AutoContrast", "Br": "Brightness", "Co": "Color", "Ct": "Contrast", "Eq": "Equalize", "In": "Invert",
    "Ro": "Rotate", "Sa": "SolarizeAdd", "Sh": "Sharpness", "So": "Solarize", "Sx": "ShearX",
    "Sy": "ShearY", "Tx": "TranslateX", "Ty": "TranslateY", "De": "Desaturate", "Bl": "GaussianBlurRand",
}  # fmt: skip

TABLES = {
    "v0": """
        Eq .8, Sy .8 4; Co .4 9, Eq .6; Co .4 1, Ro .6 8; So .8 3, Eq .4; So .4 2, So .6 2;
        Co .2 0, Eq .8; Eq .4, Sa .8 3; Sx .2 9, Ro .6 8; Co .6 1, Eq 1; In .4, Ro .6 0;
        Eq 1, Sy .6 3; Co .4 7, Eq .6; Po .4 6, Ac .4; So .6 8, Co .6 9; So .2 4, Ro .8 9;
        Ro 1 7, Ty .8 9; Sx 0 0, So .8 4; Sy .8 0, Co .6 4; Co 1 0, Ro .6 2; Eq .8, Eq 0;
        Eq 1, Ac .6; Sy .4 7, Sa .6 7; Po .8 2, So .6 10; So .6 8, Eq .6; Co .8 6, Ro .4 5
    """,
    "imagenet": """
        Po .4 8, Ro .6 9; So .6 5, Ac .6; Eq .8, Eq .6; Po .6 7, Po .6 6; Eq .4, So .2 4;
        Eq .4, Ro .8 8; So .6 3, Eq .6; Po .8 5, Eq 1; Ro .2 3, So .6 8; Eq .6, Po .4 6;
        Ro .8 8, Co .4 0; Ro .4 9, Eq .6; Eq 0, Eq .8; In .6, Eq 1; Co .6 4, Ct 1 8;
        Ro .8 8, Co 1 2; Co .8 8, So .8 7; Sh .4 7, In .6; Sx .6 5, Eq 1; Co .4 0, Eq .6;
        Eq .4, So .2 4; So .6 5, Ac .6; In .6, Eq 1; Co .6 4, Ct 1 8; Eq .8, Eq .6
    """,
    "cifar10": """
        In .1, Ct .2 6; Ro .7 2, Tx .3 9; Sh .8 1, Sh .9 3; Sy .5 8, Ty .7 9; Ac .5, Eq .9;
        Sy .2 7, Po .3 7; Co .4 3, Br .6 7; Sh .3 9, Br .7 9; Eq .6, Eq .5; Ct .6 7, Sh .6 5;
        Co .7 7, Tx .5 8; Eq .3, Ac .4; Ty .4 3, Sh .2 6; Br .9 6, Co .2 8; So .5 2, In 0;
        Eq .2, Ac .6; Eq .2, Eq .6; Co .9 9, Eq .6; Ac .8, So .2 8; Br .1 3, Co .7 0;
        So .4 5, Ac .9; Ty .9 9, Ty .7 9; Ac .9, So .8 3; Eq .8, In .1; Ty .7 9, Ac .9
    """,
    "svhn": """
        Sx .9 4, In .2; Sy .9 8, In .7; Eq .6, So .6 6; In .9, Eq .6; Eq .6, Ro .9 3;
        Sx .9 4, Ac .8; Sy .9 8, In .4; Sy .9 5, So .2 6; In .9, Ac .8; Eq .6, Ro .9 3;
        Sx .9 4, So .3 3; Sy .8 8, In .7; Eq .9, Ty .6 6; In .9, Eq .6; Ct .3 3, Ro .8 4;
        In .8, Ty 0 2; Sy .7 6, So .4 8; In .6, Ro .8 4; Sy .3 7, Tx .9 3; Sx .1 6, In .6;
        So .7 2, Ty .6 7; Sy .8 4, In .8; Sx .7 9, Ty .8 3; Sy .8 5, Ac .7; Sx .7 2, In .1
    """,
    "3a": "So 1 5; De 1 10; Bl 1 10",
}

type Entry = tuple[object, float, int | None]


def sub_policies(table: str, posterize: object) -> list[list[Entry]]:
    """A table's sub-policies, with the operations by name. timm has three kinds of `posterize`."""
    names = {**_NAMES, "Po": posterize}

    def entry(code: str, probability: str, level: str | None = None) -> Entry:
        return names[code], float(probability), None if level is None else int(level)

    return [[entry(*text.split()) for text in row.split(",")] for row in TABLES[table].split(";")]
