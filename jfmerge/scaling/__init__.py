"""From rows to scaled fulls: rocking events, frame scales, partials to fulls, corrections."""
