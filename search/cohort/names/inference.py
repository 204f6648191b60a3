"""Infer a column's role from its name, and a visit's time from its code."""

import re
from enum import Enum
from functools import lru_cache

import numpy as np

from search.cohort.names.regions import HEAD_SIZE_COLUMN


class InferredRole(Enum):
    """The role that a column's name suggests. Its values and the study's options override it.

    Each value is the reported reason why such a column is not a feature by default.
    """

    ROW_NUMBER = "row numbers"
    SUBJECT = "names the person"
    KINSHIP_GROUP = "names the family"
    ID = "an id"
    OTHER_ID = "an id of something else"
    VISIT = "a visit"
    TIME = "a time or date"
    EVENT_TIME = "a time to an event or to censoring"
    FORM_STATUS = "the status of a form"
    SITE = "a site or scanner"
    HEAD_SIZE = "head size"
    QUALITY = "the scan's quality"
    SCORE = "a diagnostic score"
    DIAGNOSIS = "a diagnosis"
    SYNTHETIC_MARKER = "marks generated data"
    # These are assigned by dialects and joins, never from the name alone.
    DERIVED = "a total, or derived from other measures"
    SOFTWARE_METADATA = "a note of the program that measured"
    NAME_COLLISION = "another column has this name"


DIRECTORY_ID_COLUMN = "folder"
_WORD_BREAKS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_LONG_NUMBER = re.compile(r"\d{3,}")
_ID_SUFFIX = r"( ?(u?id|no|nr|num|number|code|key|name|label|identifier))"
_SUBJECT = (
    r"(src |study )?(subj(ect)?|sub|participant|patient|person|individual|p(a)?t(?=.)|proband|donor"
    r"|speaker|volunteer|animal(?!s)|mouse)"  # `ANIMALS` is a fluency score
)
_KINSHIP = r"fam(ily|ilie|ille|ilia)?|pedigree|kindred|kin(ship)?|sib(ship)?|household|twin ?pair"
_RELATIVE = r"twin|mother|father|m(at|aternal)|paternal|parent|sibling"
_SCORES = (
    r"mmse|cdr(sb|sob|sum|glob\w*)?|adas\w*|moca|faq\w*|ravlt|npi\w*|gds|ados|adi r|srs|scq"
    r"|aq total|(mds )?updrs\w*|hoehn|panss\w*|ham ?d|hdrs|bdi|madrs|ymrs|edss|m ?pacc\w*"
    r"|limm\w*|ldel\w*|mmscore|cdglobal|cdmemory|totscore|total13|trabscor|digitscor|naccmmse"
    r"|mini ?mental|clinical dementia|adni (mem|ef)|ecog (pt|sp)|cerad|durill|mmse\w+|moca\w+"
    r"|ace (r|iii)|cdrtot\w*|gdscale|gdtotal|np[1-4]\w?tot|mcatot|3ms|mmst|perscare"
)
_TIME_UNIT = r"(days?|weeks?|months?|years?|yrs?|time)"
_EVENT = r"(event|death|relapse|recurrence|progression|last (contact|visit|seen))"
_FIELD_STRENGTH = r"(magnetic )?(field ?strength|fldstreng)|tesla"
_ROLE_PATTERNS = {  # by name in InferredRole; the first match takes precedence
    "ROW_NUMBER": r"unnamed( \d+)*|index|idx|level 0|row( ?(id|no|num|number|names?|index))?"
    r"|no|nr|(s|sl|serial) ?(no|number)",
    "SUBJECT": rf"{_SUBJECT}s?{_ID_SUFFIX}?|id {_SUBJECT}|rid|pid|sid|eid|mrn|naccid|guid|oasisid"
    r"|pidn|(nhs|medical record) (no|number)",
    "KINSHIP_GROUP": rf"(rel )?({_KINSHIP}){_ID_SUFFIX}?|id ({_KINSHIP})"
    rf"|(.* )?({_KINSHIP}|{_RELATIVE}) ?(\w+ )?id|fid|hh ?id",
    "VISIT": rf"(visit|session|ses|wave|time ?point|tp|(redcap )?event){_ID_SUFFIX}?|viscode ?2?",
    "SITE": r"((study|scan|imaging|mri) )?(site|cent(er|re)|scanner( ?(model|type))?|hospital"
    rf"|batch|manufacturer){_ID_SUFFIX}?|{_FIELD_STRENGTH}|cvs version"
    # The documented site fields of NACC, REDCap and UK Biobank.
    r"|naccadc|(redcap )?data access group|(f )?54 \d 0|(participant )?p54 i\d",
    "OTHER_ID": r"(.* )?(spouse|partner|match(ed)?|pair|rater|group|protocol) ?(\w+ )?id",
    "ID": rf"(.* )?(id|uid|uuid|identifier)|id [a-z]+|name|file( ?name)?|path|{DIRECTORY_ID_COLUMN}"
    rf"|(scan|image|mri|sample|record(ing)?|case|loni|series){_ID_SUFFIX}?|accession.*|code|mrid"
    rf"|study{_ID_SUFFIX}",
    "TIME": rf"{_TIME_UNIT}( bl)?|(.* )?(date|datetime|timestamp|stamp)( .*)?|(exam|scan|run|user"
    rf"|vis|visit|birth)date( ?2| bl)?|dob|{_TIME_UNIT} (since|from|to|after|until) .*|mr delay"
    rf"|(visit|scan|study|exam|fu|elapsed|conversion) {_TIME_UNIT}|(.* )?follow ?up( .*)?|visit .*"
    r"|time (in )?(days|weeks|months|years)|(n|num|number of) visits",
    "EVENT_TIME": rf"(os|[pdre]fs|tte)( ({_TIME_UNIT}|status|event))?|(fu|s|surv)time"
    rf"|(.* )?(surv(ival)?|censor(ed|ing)?|({_TIME_UNIT}|age)( at| of| to)? {_EVENT}"
    rf"|{_EVENT} {_TIME_UNIT})( .*)?",
    "FORM_STATUS": r".+ complete|(.* )?(form|crf) ?status",
    "HEAD_SIZE": r"((estimated|total|tissue) )*(intra ?cranial( cavity)?( ic)?|[es]?tiv|(nacc)?icv)"
    r"( ?vol(ume)?)?( (mm3|cm3|ml))?|(tissue )?ic( volume)? cm3|head ?size",
    "QUALITY": r"(.* )?(qc|euler|(scan|image|mri) quality|mean ?fd)( .*)?|overallqc"
    r"|([lr]h ?)?surface ?holes",
    "SCORE": rf"(.* )?({_SCORES})\d*( .*)?",
    "DIAGNOSIS": r"(.* )?(s?dx\w*|diagnos[ie]s|diag|dsm|icd\d*)( .*)?|naccudsd|dement(ed|ia)"
    r"|((research|clinical|disease|patient|study) )?(group|class|label|outcome|status)"
    r"|convert(ed|[eo]r)( .*)?|conversion|(age (at |of )?)?onset( age)?"
    r"|(disease|illness) (duration|stage)",
    "SYNTHETIC_MARKER": r"synthetic",
}
_ANY_ROLE = re.compile("|".join(f"(?P<{role}>{regex})" for role, regex in _ROLE_PATTERNS.items()))
_AGE = re.compile(r"(interview )?age( ?(at (scan|visit|baseline|mri)|(in )?years|yrs|bl))?")
_DESCRIBED_BY_DEFAULT = re.compile(
    r"sex|(pt)?gender|male|m f|apoe ?4|(pt)?educat(ion)?|educ|mmse|moca|faq|adas ?(cog)? ?(11|13)?"
    r"|cdr( ?(sb|sob))?|limmtotal|ldeltotal"
)
_TRAIT = re.compile(
    r"\b(age|sex[eo]?|geschlecht|(pt)?gender|(fe)?male|m f|(pt)?edu\w*|school\w*|apo ?e\w*|e4"
    r"|geno\w*|haplo\w*|allele\w*|carrier|rs\d+|snp\w*|hand(ed\w*)?|(pt)?(rac|eth)cat|race"
    r"|ethnic\w*|marital|ptmarry|living|occupation|job|employ\w*|income|ses|bmi|smok\w*|alcohol"
    r"|medic\w*|meds?|drugs?|history|diabet\w*|hypertens\w*|stroke|depress\w*|severity|stage"
    r"|grade|score|braak|fazekas|amyloid|atn|\w+ pos(itiv\w+)?)\b"
)
_EQUIPMENT = r"site\w*|scanner\w*|batch|manufacturers?|vendor|coil|(col|orig)prot|protocol"
# These are ambiguous within a longer name, such as `years_of_study` or `hospital_admissions`.
_CONTEXT = (
    r"cent(er|re|ro)|zentrum|hospital|clinic|institut\w*|plate|lab|machine|device|instrument|prot"
    r"|sequence|phase|cohort|data ?set|study|source|software|versions?"
)
_FILLER = (
    r"id|no|nr|num|number|code|name|type|model|serial|mri?|scan|imaging|acq\w*|data|recruit\w*"
)
_ACQUISITION = re.compile(
    rf"\b({_EQUIPMENT}|{_FIELD_STRENGTH})\b"
    rf"|^(({_FILLER}) )*({_CONTEXT})( ({_CONTEXT}|{_FILLER}))*$"
)
_FIRST_VISIT = re.compile(r"bl|base ?line|sc|scmri|screen(ing)?")
_VISIT_UNIT = r"(m|mo|months?|y|yr|years?)"
_TIMED_VISIT = re.compile(rf"{_VISIT_UNIT}[ _-]?(\d+)|(\d+)[ _-]?{_VISIT_UNIT}")
_NUMBERED_VISIT = re.compile(r"(?:ses|session|v|visit|t|tp|wave|mr|fu)?[ _-]?(\d+)")


def separate_words(name: str) -> str:
    """Return `name` as lowercase words, split at punctuation and camelCase boundaries."""
    return _WORD_BREAKS.sub(" ", name).strip().lower()


def infer_role(name: str) -> InferredRole | None:
    """Return the role that the column name suggests, or None."""
    # The names in a very wide table differ mostly in their numbers, so this makes the cache hit.
    return _match_role(_LONG_NUMBER.sub("000", name))


@lru_cache(maxsize=1 << 16)
def _match_role(name: str) -> InferredRole | None:
    if name == HEAD_SIZE_COLUMN:
        return InferredRole.HEAD_SIZE
    # Try without and with camelCase boundaries: "MoCA" is one word, and "SubjectID" is two.
    for spelling in dict.fromkeys((separate_words(name.lower()), separate_words(name))):
        if match := _ANY_ROLE.fullmatch(spelling):
            return InferredRole[str(match.lastgroup)]
    return None


def is_age(name: str) -> bool:
    return "age" in name.lower() and _AGE.fullmatch(separate_words(name)) is not None


def is_described_by_default(name: str) -> bool:
    """Return whether the column is a demographic or score that `describe` includes by default."""
    return is_age(name) or _DESCRIBED_BY_DEFAULT.fullmatch(separate_words(name.lower())) is not None


def is_subject_trait(name: str) -> bool:
    """Return whether the column describes the subject, as sex or genotype do, and not the site."""
    match = _TRAIT.search(f"{separate_words(name)} {separate_words(name.lower())}")
    return match is not None and not is_acquisition(name)


def is_acquisition(name: str) -> bool:
    """Return whether the column describes where or how a row was measured."""
    return _ACQUISITION.search(separate_words(name)) is not None


def is_field_strength(name: str) -> bool:
    return re.fullmatch(_FIELD_STRENGTH, separate_words(name)) is not None


def parse_visit_months(code: str) -> float:
    """Return the months since the first visit for a code such as `bl` or `m06`, or else NaN."""
    code = code.lower().removeprefix("ses-")
    if _FIRST_VISIT.fullmatch(code):
        return 0.0
    if match := _TIMED_VISIT.fullmatch(code):
        return float(match[2] or match[3]) * (12 if (match[1] or match[4])[0] == "y" else 1)
    return np.nan


def parse_visit_number(code: str) -> float:
    """Return the number in a code such as `V2`, -1 for a first-visit code, or else NaN."""
    match = _NUMBERED_VISIT.fullmatch(code.lower())
    return float(match[1]) if match else -1.0 if parse_visit_months(code) == 0 else np.nan
