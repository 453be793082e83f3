"""What a workdir's report says."""

import itertools

from permsnr_jax.config.fields import ReportOptions
from permsnr_jax.report.findings import said
from permsnr_jax.report.gather import collect, open_compatible


def report_on(workdir, *models, **options):
    return said(collect(open_compatible([workdir]), ReportOptions(**options), models))


def sentences_of(workdir, *models, **options):
    """Those beside the tables, of which the findings are some."""
    return list(itertools.chain(*report_on(workdir, *models, **options).by_section.values()))


def all_said(workdir, *models, **options):
    return " ".join(sentences_of(workdir, *models, **options))
