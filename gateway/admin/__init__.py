"""Operations that the admin API, the console and the commands share."""
