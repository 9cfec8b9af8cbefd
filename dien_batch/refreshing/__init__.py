"""Making a bundle current, with no training and no torch."""

from dien_batch.refreshing._refresh import refresh, with_admitted_items
