"""FreeSurfer's structures, and one standard name (that of version 7) for each measure."""

import re
from functools import cache, lru_cache
from typing import Any

from search.cohort.model import Region

# Desikan-Killiany, in FreeSurfer's order.
CORTICAL_REGIONS = (
    "bankssts", "caudalanteriorcingulate", "caudalmiddlefrontal", "cuneus", "entorhinal",
    "fusiform", "inferiorparietal", "inferiortemporal", "isthmuscingulate", "lateraloccipital",
    "lateralorbitofrontal", "lingual", "medialorbitofrontal", "middletemporal", "parahippocampal",
    "paracentral", "parsopercularis", "parsorbitalis", "parstriangularis", "pericalcarine",
    "postcentral", "posteriorcingulate", "precentral", "precuneus", "rostralanteriorcingulate",
    "rostralmiddlefrontal", "superiorfrontal", "superiorparietal", "superiortemporal",
    "supramarginal", "frontalpole", "temporalpole", "transversetemporal", "insula",
)  # fmt: skip

PAIRED_STRUCTURES = (
    "Lateral-Ventricle", "Inf-Lat-Vent", "Cerebellum-White-Matter", "Cerebellum-Cortex",
    "Thalamus", "Caudate", "Putamen", "Pallidum", "Hippocampus", "Amygdala", "Accumbens-area",
    "VentralDC", "vessel", "choroid-plexus", "WM-hypointensities", "non-WM-hypointensities",
)  # fmt: skip

MIDLINE_STRUCTURES = (
    "3rd-Ventricle", "4th-Ventricle", "5th-Ventricle", "Brain-Stem", "CSF", "WM-hypointensities",
    "non-WM-hypointensities", "Optic-Chiasm", "CC_Posterior", "CC_Mid_Posterior", "CC_Central",
    "CC_Mid_Anterior", "CC_Anterior",
)  # fmt: skip

# A healthy brain may lack these, so a zero is a valid value and a large one is not implausible.
OPTIONAL_STRUCTURES = frozenset(
    {"5th-Ventricle", "vessel", "WM-hypointensities", "non-WM-hypointensities", "Optic-Chiasm"}
)

HEAD_SIZE_COLUMN = "eTIV"
type NamedRegion = tuple[str, Region | None]  # a standard column name, and its region

SIDES: dict[str, Any] = {"lh": "left", "l": "left", "left": "left"}
SIDES |= {"rh": "right", "r": "right", "right": "right"}
_MEASURES: dict[str, Any] = {
    "thickness": "thickness", "thickavg": "thickness", "thick": "thickness", "volume": "volume",
    "vol": "volume", "grayvol": "volume", "area": "area", "surfavg": "area", "surfarea": "area",
    "volumemm3": "volume", "thicknessmm": "thickness", "areamm2": "area",
}  # fmt: skip
_VOLUME_SUFFIXES = ("", "volume", "vol", "volumemm3", "mm3")
_STRUCTURE_ALIASES = {
    "Lateral-Ventricle": ["LatVent"], "Thalamus": ["Thalamus-Proper", "thal"], "Caudate": ["caud"],
    "Putamen": ["put"], "Pallidum": ["pal"], "Hippocampus": ["hippo"], "Amygdala": ["amyg"],
    "Accumbens-area": ["accumb", "Accumbens"], "Inf-Lat-Vent": ["inferior lateral ventricle"],
}  # fmt: skip
_TOTAL_ALIASES = {
    HEAD_SIZE_COLUMN: ["EstimatedTotalIntraCranialVol", "IntraCranialVol", "ICV", "TIV"],
    "CerebralWhiteMatterVol": ["CorticalWhiteMatterVol"],
    "lhCerebralWhiteMatterVol": ["lhCorticalWhiteMatterVol"],
    "rhCerebralWhiteMatterVol": ["rhCorticalWhiteMatterVol"],
}
_ANY_PARCEL = re.compile(
    r"(lh|rh|l|r)[_. -](.+)[_. -](thickness|thickavg|volume|area|surfavg)", re.I
)
_NOT_PARCEL = re.compile(
    r"mean(thickness)?|whitesurfarea|numvert|unknown|cortex|total|aparc.*|ba(exvivo.*)?"
)
_ANY_SEGMENT = re.compile(r"(?:(left|right)|(?:wm|ctx)-(lh|rh))-.+", re.I)
_PUNCTUATION = re.compile(r"[\W_]+")


def normalize_name(name: str) -> str:
    """Remove case and punctuation, as R writes `Left-Hippocampus` as `Left.Hippocampus`."""
    return _PUNCTUATION.sub("", name).casefold()


def name_parcel(side: str, name: str, measure: str) -> NamedRegion:
    """Return the standard name, such as `lh_insula_area`, and region of a cortical parcel."""
    region = Region(name, SIDES[side], _MEASURES[measure], cortical=True)
    return f"{side[0]}h_{name}_{region.measure}", region


def name_segment(side: str | None, name: str) -> NamedRegion:
    """Return the standard name, such as `Left-Caudate`, and region of a segmented volume."""
    if side is None:
        return name, Region(name, None, "volume", cortical=False)
    return f"{SIDES[side].title()}-{name}", Region(name, SIDES[side], "volume", cortical=False)


@cache
def _build_spelling_index() -> dict[str, NamedRegion]:
    index: dict[str, NamedRegion] = {}
    for name, aliases in _TOTAL_ALIASES.items():
        index |= dict.fromkeys(map(normalize_name, (name, *aliases)), (name, None))
    for name in MIDLINE_STRUCTURES:
        r_name = f"X{name}" if name[0].isdigit() else name  # R prefixes a leading digit
        for stem in map(normalize_name, (name, r_name)):
            index |= {stem + suffix: name_segment(None, name) for suffix in _VOLUME_SUFFIXES}
    for side in SIDES:
        for name in PAIRED_STRUCTURES:
            for stem in map(normalize_name, (name, *_STRUCTURE_ALIASES.get(name, ()))):
                for suffix in _VOLUME_SUFFIXES:
                    index[side + stem + suffix] = name_segment(side, name)
        for name in CORTICAL_REGIONS:
            for measure in _MEASURES:
                index[side + name + measure] = name_parcel(side, name, measure)
    return index


@lru_cache(maxsize=1 << 18)
def recognize_region(header: str, in_segmentation: bool = False) -> NamedRegion:
    """Return the standard name of a column, and the region that it measures or None.

    With `in_segmentation` (a table of segmentation volumes), any column with a side is a region.
    """
    if known := _build_spelling_index().get(normalize_name(header)):
        return known
    # A parcel of another atlas needs FreeSurfer's or ENIGMA's notation: `L_knee_thickness` is none.
    parcel = _ANY_PARCEL.fullmatch(header)
    if parcel and not _NOT_PARCEL.fullmatch(normalize_name(parcel[2])):
        side, measure = parcel[1].lower(), parcel[3].lower()
        if len(side) == 2 or measure.endswith("avg"):
            return name_parcel(side, parcel[2].replace("&", "_and_"), measure)
    if in_segmentation and (segment := _ANY_SEGMENT.fullmatch(header)):
        side = SIDES[(segment[1] or segment[2]).lower()]
        return header, Region(header.split("-", 1 if segment[1] else 2)[-1], side, "volume", False)
    return header, None
