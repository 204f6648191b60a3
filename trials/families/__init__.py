"""The embedding families that a study can search, simplest first."""

from trials.families.base import EmbeddingFamily
from trials.families.featurewise import KernelFamily, NoEmbedding, NormalScoresFamily, TreesFamily
from trials.families.manifold import IsomapFamily, LLEFamily
from trials.families.pca import PCAFamily
from trials.families.pgdm_isomap import PGDMIsomapFamily

FAMILIES: dict[str, EmbeddingFamily] = {
    family.name: family
    for family in (
        NoEmbedding(),
        PCAFamily(),
        LLEFamily(),
        IsomapFamily(),
        PGDMIsomapFamily(),
        NormalScoresFamily(),
        KernelFamily(),
        TreesFamily(),
    )
}
