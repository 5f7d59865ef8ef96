"""`ascend-spec audit`: is the output distributed as the target model's?"""
